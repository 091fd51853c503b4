"""Checks, downloads, starts, watches and stops."""

import json
import os
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

from pydantic import SecretStr
from rich.console import Console

from chiasm.gateway.fleet.models_file import Listed
from chiasm.gateway.http.https import https_context
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.tenants import Tenants
from chiasm.models.adapters import load_adapters
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.registry import is_tuned, load_native
from chiasm.models.vllm_folder import runs_own_code
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import join_address, listen
from chiasm.runtime.telemetry.log_writer import log_writer
from chiasm.tools.launcher import children
from chiasm.tools.launcher.engine_check import check_in_new_process, check_split, wait_for_check_by
from chiasm.tools.launcher.gpus import usable_gpus
from chiasm.tools.launcher.probes import reachable_host
from chiasm.tools.launcher.processes import Child, Processes
from chiasm.tools.launcher.settings import ServeSettings
from chiasm.wire.rpc.tls import PeerTls

POLL_INTERVAL_S = 0.25
RESTART_INTERVAL_S = 5
PROBE_INTERVAL_S = 4
EXIT_ALLOWANCE_S = 10  # beyond --shutdown-timeout
NO_REDIS = (
    "redis-server was not found, so nothing is cached; install it with "
    "`apt install redis-server` or `brew install redis`, or give --redis-url"
)

console = Console(file=cast(IO[str], log_writer()), markup=False, highlight=False, soft_wrap=True)


def serve(models: Sequence[Listed[ServeSettings]]) -> None:
    settings = models[0].settings  # for what all models share
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        cleanup.callback(log_writer().drain)
        listen(settings.host, settings.port).close()
        for read_files in (Tenants, https_context, PeerTls.of):  # before the long wait
            read_files(settings)
        models = [replace(listed, settings=_download(listed.settings)) for listed in models]
        show = _show if settings.log_format == "text" else _show_bare
        with closing(Processes(show)) as processes:
            _run(models, processes)


def _download(settings: ServeSettings) -> ServeSettings:
    """Fetches the model once, where progress bars can be seen. The services read its folder."""
    checkpoint = Checkpoint(settings.model, settings.revision)
    names, tuned = (
        settings.served_model_name or [settings.model],
        is_tuned(checkpoint, settings.encoder_impl),
    )
    # As much as can be is checked before the long wait.
    runs_own_code(checkpoint, settings)
    load_adapters(settings.lora_modules, load_native(checkpoint) if tuned else None, names)
    if tuned:
        ServedModel.load(settings, checkpoint)
    if not all(map(checkpoint.has, checkpoint.shards)):
        check_in_new_process(settings.engine_args)
        if not tuned and checkpoint.commit:
            console.print(f"Checking {settings.model}")
            check_split(settings)
        console.print(f"Fetching the weights of {settings.model}")
    checkpoint.fetch(checkpoint.shards)
    if runs_own_code(checkpoint, settings):
        checkpoint.fetch_code()
    changes: dict[str, object] = {"model": str(checkpoint.folder), "served_model_name": names}
    if not checkpoint.has_media_settings:
        changes |= {"encoders": 0, "preprocessors": 0}
    return settings.model_copy(update=changes)


def _run(models: Sequence[Listed[ServeSettings]], processes: Processes) -> None:
    settings, caches = models[0].settings, []
    shared: dict[str, object] = {"peer_tls_dir": children.private_peers(settings, processes.folder)}
    if not (settings.data_dir or settings.database_url or settings.object_store_url):
        data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        shared["data_dir"] = Path(data_home, "chiasm")
        if "store_by_default" not in settings.model_fields_set:  # nobody has asked to keep prompts
            shared["store_by_default"] = False
    if settings.redis_url is None and any(listed.settings.encoders for listed in models):
        if program := children.find_redis_server():
            redis, url = children.private_redis(program, processes.folder, settings.redis_maxmemory)
            caches.append(redis)
            shared["redis_url"] = SecretStr(url)
        else:
            console.print(NO_REDIS)
    models = [replace(m, settings=m.settings.model_copy(update=shared)) for m in models]
    gpus = max((usable_gpus(listed.settings) for listed in models), key=len)
    waves = children.services(models, gpus, processes.folder)
    first_wave = [*caches, *waves[0]]
    with processes.holding_output():  # so that a refusal of the arguments is the only message
        for child in first_wave:
            processes.start(child)
        _check_engine_args(models, first_wave)
    _wait_until_ready(processes, first_wave)
    for wave in waves[1:]:
        for child in wave:
            processes.start(child)
        _wait_until_ready(processes, wave)
    log_writer().drain()
    with suppress(OSError):
        print(_welcome(settings), flush=True)
    with suppress(KeyboardInterrupt):
        _keep_running(processes)
    console.print("Stopping when running requests end. Press Ctrl-C again to stop now.")
    processes.stop(waves[-1][-1:], settings.shutdown_timeout + EXIT_ALLOWANCE_S)
    processes.stop(processes.running, EXIT_ALLOWANCE_S)


def _check_engine_args(models: Sequence[Listed[ServeSettings]], started: Sequence[Child]) -> None:
    decoders = [child for child in started if child.name.startswith("decoder")]
    if not decoders:  # on GPUs, they wait for the encoders
        for listed in models:
            check_in_new_process(listed.settings.engine_args)
    elif any(listed.settings.engine_args.strip() for listed in models):
        for decoder in decoders:
            wait_for_check_by(decoder)


def _wait_until_ready(processes: Processes, starting: Sequence[Child]) -> None:
    waiting = list(starting)
    with console.status("") as status:
        while waiting:
            status.update(f"Starting {', '.join(child.name for child in waiting)}")
            time.sleep(POLL_INTERVAL_S)
            for child in processes.collect_dead():
                raise StartupError(f"the {child.name} did not start: {_cause(child)}")
            for child in [child for child in waiting if child.is_ready()]:
                waiting.remove(child)
                child.num_missed_probes = 0
                console.print(f"Started {child.name} in {time.monotonic() - child.started:.0f} s")


def _keep_running(processes: Processes) -> None:
    stopped: list[Child] = []
    probed = 0.0
    while True:
        time.sleep(POLL_INTERVAL_S)
        if time.monotonic() - probed > PROBE_INTERVAL_S:
            processes.kill_silent()
            probed = time.monotonic()
        for child in processes.collect_dead():
            console.print(f"The {child.name} stopped ({_cause(child)}); starting it again")
            stopped.append(child)
        for child in [c for c in stopped if time.monotonic() - c.started > RESTART_INTERVAL_S]:
            stopped.remove(child)
            processes.start(child)


def _cause(child: Child) -> str:
    return child.complaint or f"exit status {child.process.returncode}"


def _show(name: str, line: str) -> None:
    console.print(f"{name} | {line}", style="dim")


def _show_bare(name: str, line: str) -> None:
    console.print(line)


def _welcome(settings: ServeSettings) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{join_address(reachable_host(settings.host), settings.port)}"
    request = {
        "model": settings.served_model_name[0],
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 32,
        "temperature": 0,
    }
    key = '-H "Authorization: Bearer $KEY" ' if settings.api_key or settings.tenants else ""
    return (
        f"Chiasm is ready at {url}. Open that for the playground, or try:\n\n"
        f"  curl {url}/v1/chat/completions {key}-H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(request))}\n"
    )
