"""What `chiasm serve` runs: each child's command, environment and readiness check."""

import json
import os
import shutil
import socket
import ssl
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from pydantic import SecretStr

from chiasm.decoder.settings import SUGGESTED_FLAGS, DecoderOptions
from chiasm.encoder.settings import EncoderOptions
from chiasm.gateway.fleet.models_file import Listed
from chiasm.gateway.settings import MODEL_SETTINGS, GatewayOptions
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host import nvidia
from chiasm.runtime.host.cores import LOCK_FILE
from chiasm.runtime.host.machine import free_port, free_ports, num_cores
from chiasm.runtime.settings import Settings
from chiasm.tools.launcher.gpus import Placement, share_out
from chiasm.tools.launcher.probes import LOOPBACK, PROBE_TIMEOUT_S, gateway_answers, is_serving
from chiasm.tools.launcher.processes import Child
from chiasm.tools.launcher.settings import ServeSettings
from chiasm.wire.rpc.certificate import self_signed

SPLIT_ROLES = {"decoder": "decode", "prefiller": "prefill"}
HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
SERVE_FLAGS = [f"--{name.replace('_', '-')}" for name in ServeSettings.model_fields]
# The engine's start-up advice would bury the progress lines. --log-level debug shows it.
QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TORCH_LOGS": "-all",
    "PYTHONWARNINGS": "ignore::FutureWarning",
}


def find_redis_server() -> str | None:
    """Finds redis-server on PATH, or beside this Python, where `make setup` links it."""
    return shutil.which("redis-server") or shutil.which(
        "redis-server", path=Path(sys.executable).parent
    )


def private_redis(program: str, folder: Path, maxmemory: int) -> tuple[Child, str]:
    """Returns a Redis that only this user can reach and that saves nothing, and its URL."""
    path = folder / "redis.sock"
    options = {
        "port": 0,
        "unixsocket": path,
        "unixsocketperm": 600,
        "dir": folder,
        "save": "",
        "maxmemory": int(maxmemory),
        "maxmemory-policy": "allkeys-lru",
        "loglevel": "warning",
        "logfile": folder / "redis.log",
    }
    command = [program, *(word for k, v in options.items() for word in (f"--{k}", str(v)))]

    def answers() -> bool:
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.settimeout(PROBE_TIMEOUT_S)
            probe.connect(str(path))
            probe.sendall(b"PING\r\n")
            return probe.recv(16).startswith(b"+PONG")
        return False

    return Child("redis", command, os.environ, answers, answers), f"unix://{path}"


def private_peers(settings: ServeSettings, folder: Path) -> Path | None:
    """The services' --peer-tls-dir. Where clients need a key, the machine's other users must not
    get round it by the services' own ports. `folder` is one that only this user can read."""
    if settings.peer_tls_dir or not (settings.api_key or settings.tenants):
        return settings.peer_tls_dir
    for name, content in self_signed(settings.peer_tls_name).items():
        (folder / name).write_bytes(content)
    return folder


@dataclass
class _Pools:
    """One model's services, and the gateway's settings by which it finds them."""

    encoders: list[Child] = field(default_factory=list)
    decoders: list[Child] = field(default_factory=list)  # and prefillers
    preprocessors: list[Child] = field(default_factory=list)
    addresses: dict[str, list[str]] = field(default_factory=dict)

    @property
    def children(self) -> list[Child]:
        return [*self.decoders, *self.encoders, *self.preprocessors]


def services(
    models: Sequence[Listed[ServeSettings]], gpus: Sequence[str], folder: Path
) -> list[list[Child]]:
    """Returns the services in waves. Each wave must be ready before the next starts.

    The gateway, which alone listens on --host, comes last. `folder` is for files that they share.
    """
    placements = share_out([listed.settings for listed in models], gpus, nvidia.memories)
    placed = [replace(m, settings=p.settings) for m, p in zip(models, placements, strict=True)]
    on_cpu = [placement.settings for placement in placements if not placement.decoders]
    num_workers = sum(settings.num_workers for settings in on_cpu)
    engine_threads = max(1, num_cores() // max(1, num_workers))
    encoder_threads = max(1, num_cores() // max(1, sum(m.settings.encoders for m in placed)))
    pools = [
        _pools(listed, placement, engine_threads, encoder_threads, is_alone=len(models) == 1)
        for listed, placement in zip(placed, placements, strict=True)
    ]
    gateway = _gateway(placed, pools, folder)

    num_threads = sum(
        (settings.decoder_threads or engine_threads) * settings.num_workers
        + (settings.encoder_threads or encoder_threads) * settings.encoders
        for settings in on_cpu
    )
    for own, placement in zip(pools, placements, strict=True):
        if num_threads > num_cores() and not placement.decoders:
            for child in own.children:
                child.environment = {**child.environment, LOCK_FILE: str(folder / "cores.lock")}
    if len(on_cpu) == len(models):
        return [[*(child for own in pools for child in own.children), gateway]]

    # An engine measures its GPU as it starts, and nothing else there may change meanwhile.
    if any(placement.is_shared for placement in placements):
        engines = [[decoder] for own in pools for decoder in own.decoders]
    else:
        engines = [list(filter(None, wave)) for wave in zip_longest(*(p.decoders for p in pools))]
    encoders = list(chain(*(own.encoders for own in pools)))
    return [encoders, *engines, [*chain(*(own.preprocessors for own in pools)), gateway]]


def _pools(
    listed: Listed[ServeSettings],
    placement: Placement,
    engine_threads: int,
    encoder_threads: int,
    *,
    is_alone: bool,
) -> _Pools:
    settings, pools = listed.settings, _Pools()
    gateway_ports = {settings.port, settings.probe_port}

    def replicas(role: str, options: type[Settings], count: int, **wiring: object) -> list[Child]:
        children = []
        for index in range(count):
            port, metrics_port = free_port(gateway_ports), free_port(gateway_ports)
            pools.addresses.setdefault(f"{role}_peers", []).append(f"{LOOPBACK}:{port}")
            merged = f"{role}={LOOPBACK}:{metrics_port}"
            pools.addresses.setdefault("merge_metrics", []).append(merged)
            probe_port = free_port(gateway_ports) if settings.peer_tls_dir else None
            own = {"host": LOOPBACK, "port": port, "metrics_port": metrics_port}
            own["probe_port"] = probe_port
            command = _command(role)
            if settings.prefillers and role in SPLIT_ROLES:
                command = [*_command("decoder"), "--role", SPLIT_ROLES[role]]
                own["transfer_port"] = free_ports(settings.data_parallel_size, gateway_ports)
            environment = environment_for(settings, options, wiring | own)
            name = f"{role}-{index}" if count > 1 else role
            name += "" if is_alone else f" of {listed.id}"
            probes = (partial(is_serving, probe_port or port, of) for of in ("", "liveness"))
            children.append(Child(name, command, environment, next(probes), next(probes)))
        return children

    threads = settings.encoder_threads or encoder_threads
    pools.encoders = replicas("encoder", EncoderOptions, settings.encoders, encoder_threads=threads)
    each = settings.decoder_threads or (None if placement.decoders else engine_threads)
    for role, count in (("decoder", settings.decoders), ("prefiller", settings.prefillers)):
        pools.decoders += replicas(role, DecoderOptions, count, decoder_threads=each)
    encoder_peers = pools.addresses.pop("encoder_peers", None)
    pools.preprocessors = replicas(
        "preprocessor", PreprocessorOptions, settings.preprocessors, encoder_peers=encoder_peers
    )
    seen = placement.encoders + placement.decoders  # none on a CPU
    for child, gpus in zip(pools.encoders + pools.decoders, seen, strict=False):
        child.environment = {**child.environment, "CUDA_VISIBLE_DEVICES": gpus}
    return pools


def _gateway(
    models: Sequence[Listed[ServeSettings]], pools: Sequence[_Pools], folder: Path
) -> Child:
    settings = models[0].settings
    if settings.ssl_cert_reqs == ssl.CERT_REQUIRED and not settings.probe_port:
        raise StartupError("--ssl-cert-reqs 2 needs --probe-port, since probes have no certificate")
    wiring: dict[str, object] = {**pools[0].addresses}
    if settings.models or len(models) > 1:
        entries = [
            listed.settings.model_dump(include=set(MODEL_SETTINGS))
            | {"id": listed.id, "weight": listed.weight, **own.addresses}
            for listed, own in zip(models, pools, strict=True)
        ]
        file = folder / "models.json"
        file.write_text(json.dumps({"models": entries}, ensure_ascii=False), encoding="utf-8")
        wiring = dict.fromkeys(MODEL_SETTINGS) | {"models": file}
    environment = environment_for(settings, GatewayOptions, wiring)
    probes = (partial(gateway_answers, settings, path) for path in ("/ready?models=all", "/health"))
    return Child("gateway", _command("gateway"), environment, next(probes), next(probes))


def _command(role: str) -> list[str]:
    return [sys.executable, "-P", "-m", "chiasm", role]


def environment_for(
    settings: ServeSettings, options: type[Settings], wiring: dict[str, object]
) -> dict[str, str]:
    """Settings go by variable, since anyone on the machine can read a command line."""
    values = {name: getattr(settings, name) for name in options.model_fields} | wiring
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("CHIASM_")}
    if options in (GatewayOptions, PreprocessorOptions):  # they parse what clients send
        inherited = {k: v for k, v in inherited.items() if k not in HUB_TOKENS}
    if options is PreprocessorOptions:  # those may open the object store
        inherited = {k: v for k, v in inherited.items() if not k.startswith("AWS_")}
    given = {f"CHIASM_{k.upper()}": _text(v) for k, v in values.items() if v not in (None, [])}
    quiet = {} if settings.log_level == "debug" else QUIET
    fixed = {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
        SUGGESTED_FLAGS: " ".join(SERVE_FLAGS),
    }
    return quiet | inherited | given | fixed


def _text(value: object) -> str:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, list):
        return ",".join(value)
    return str(value) if isinstance(value, str | Path) else json.dumps(value)
