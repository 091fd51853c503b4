"""What `chiasm serve` runs: each child's command, environment and readiness check."""

import json
import os
import shutil
import socket
import ssl
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pydantic import SecretStr

from chiasm.decoder.settings import SUGGESTED_FLAGS, DecoderOptions
from chiasm.encoder.settings import EncoderOptions
from chiasm.gateway.settings import GatewayOptions
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host import nvidia
from chiasm.runtime.host.cores import LOCK_FILE
from chiasm.runtime.host.machine import free_port, free_ports, num_cores
from chiasm.runtime.settings import Settings
from chiasm.tools.launcher.gpus import place
from chiasm.tools.launcher.processes import Child
from chiasm.tools.launcher.settings import ServeSettings
from chiasm.wire.rpc.certificate import self_signed

LOOPBACK = "127.0.0.1"
PROBE_TIMEOUT_S = 1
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


def with_private_peers(settings: ServeSettings, folder: Path) -> ServeSettings:
    """Where clients need a key, the machine's other users must not get round it by the services'
    own ports. `folder` is one that only this user can read."""
    if settings.peer_tls_dir or not (settings.api_key or settings.tenants):
        return settings
    for name, content in self_signed(settings.peer_tls_name).items():
        (folder / name).write_bytes(content)
    return settings.model_copy(update={"peer_tls_dir": folder})


def services(
    settings: ServeSettings, gpus: Sequence[str], folder: Path | None = None
) -> list[list[Child]]:
    """Returns the services in waves. Each wave must be ready before the next starts.

    The gateway, which alone listens on --host, comes last. `folder` is for files that they share.
    """
    if placement := place(settings, gpus, nvidia.memories()) if gpus else None:
        settings = placement.settings
    elif settings.encoder_device == "auto":  # or it might pick a GPU's dtype, unlike the engine
        settings = settings.model_copy(update={"encoder_device": "cpu"})
    peers: dict[str, list[str]] = {}
    merged_metrics: list[str] = []
    gateway_ports = {settings.port, settings.probe_port}

    def replicas(role: str, options: type[Settings], count: int, **wiring: object) -> list[Child]:
        children = []
        for index in range(count):
            port, metrics_port = free_port(gateway_ports), free_port(gateway_ports)
            peers.setdefault(role, []).append(f"{LOOPBACK}:{port}")
            merged_metrics.append(f"{role}={LOOPBACK}:{metrics_port}")
            probe_port = free_port(gateway_ports) if settings.peer_tls_dir else None
            own = {"host": LOOPBACK, "port": port, "metrics_port": metrics_port}
            own["probe_port"] = probe_port
            command = _command(role)
            if settings.prefillers and role in SPLIT_ROLES:
                command = [*_command("decoder"), "--role", SPLIT_ROLES[role]]
                own["transfer_port"] = free_ports(settings.data_parallel_size, gateway_ports)
            environment = environment_for(settings, options, wiring | own)
            name = f"{role}-{index}" if count > 1 else role
            probes = (partial(_serving, probe_port or port, of) for of in ("", "liveness"))
            children.append(Child(name, command, environment, next(probes), next(probes)))
        return children

    threads = settings.encoder_threads or max(1, num_cores() // max(1, settings.encoders))
    encoders = replicas("encoder", EncoderOptions, settings.encoders, encoder_threads=threads)
    share = max(1, num_cores() // (settings.num_engines * settings.workers_per_decoder))
    each = settings.decoder_threads or (None if gpus else share)
    decoders = replicas("decoder", DecoderOptions, settings.decoders, decoder_threads=each)
    decoders += replicas("prefiller", DecoderOptions, settings.prefillers, decoder_threads=each)
    preprocessors = replicas(
        "preprocessor",
        PreprocessorOptions,
        settings.preprocessors,
        encoder_peers=peers.get("encoder"),
    )
    wiring: dict[str, object] = {
        "preprocessor_peers": peers.get("preprocessor"),
        "decoder_peers": peers["decoder"],
        "prefiller_peers": peers.get("prefiller"),
        "merge_metrics": merged_metrics,
    }
    if settings.ssl_cert_reqs == ssl.CERT_REQUIRED and not settings.probe_port:
        raise StartupError("--ssl-cert-reqs 2 needs --probe-port, since probes have no certificate")
    environment = environment_for(settings, GatewayOptions, wiring)
    is_ready, is_alive = (partial(_gateway_answers, settings, p) for p in ("/ready", "/health"))
    gateway = Child("gateway", _command("gateway"), environment, is_ready, is_alive)
    if placement is None:
        engine_threads = (each or share) * settings.num_engines * settings.workers_per_decoder
        if folder and engine_threads + threads * settings.encoders > num_cores():
            for child in (*decoders, *encoders, *preprocessors):
                child.environment = {**child.environment, LOCK_FILE: str(folder / "cores.lock")}
        return [[*decoders, *encoders, *preprocessors, gateway]]
    for child, own in zip(
        encoders + decoders, placement.encoders + placement.decoders, strict=True
    ):
        child.environment = {**child.environment, "CUDA_VISIBLE_DEVICES": own}
    # An engine measures its GPU as it starts, and nothing else there may change meanwhile.
    return [encoders, *([decoder] for decoder in decoders), [*preprocessors, gateway]]


def reachable_host(host: str) -> str:
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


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


def _serving(port: int, service: str) -> bool:
    with grpc.insecure_channel(f"{LOOPBACK}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(  # type: ignore[attr-defined]
                health_pb2.HealthCheckRequest(service=service), timeout=PROBE_TIMEOUT_S
            )
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


def _gateway_answers(settings: ServeSettings, path: str) -> bool:
    host, port = reachable_host(settings.host), settings.probe_port or settings.port
    connection = HTTPConnection(host, port, timeout=PROBE_TIMEOUT_S)
    if settings.ssl_certfile and not settings.probe_port:
        # It is our own child, its certificate is for a public name, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(host, port, timeout=PROBE_TIMEOUT_S, context=context)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
