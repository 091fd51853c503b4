"""Runs functions and Chiasm's services in forks of this process, which has imported vLLM once."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress

import httpx
import openai

from chiasm.cli.main import main
from chiasm.runtime.host.machine import free_port
from tests.support.processes import Gateway, flags, wait_until

FORK = multiprocessing.get_context("fork")
START_TIMEOUT_S = 240


class Failed(Exception):
    pass


def _start(work, log):
    def run():
        os.setsid()
        with open(log, "a") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        work()

    (process := FORK.Process(target=run)).start()
    return process


def _kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()


def in_fork(function, log, timeout_s=240):
    """The function's result. If it raises or hangs, this raises Failed."""
    path = log.with_suffix(".pickle")
    path.unlink(missing_ok=True)

    def work():
        try:
            result = function()
        except Exception as error:
            traceback.print_exc()
            result = Failed(f"{type(error).__name__}: {error}")
        path.write_bytes(pickle.dumps(result))

    (process := _start(work, log)).join(timeout_s)
    _kill(process)
    result = pickle.loads(path.read_bytes()) if path.exists() else Failed("it crashed or hung")
    if isinstance(result, Failed):
        raise result
    return result


class ForkedStack:
    chat = Gateway.chat

    def __init__(self, model, port):
        self.model, url = str(model), f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120
        )
        self.http = httpx.Client(base_url=url)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/ready").is_success


@contextmanager
def forked_stack(model, logs, redis_url, **decoder):
    """One of each service. Raises Failed with the last words of one that does not start."""
    ports = {role: free_port() for role in ("encoder", "decoder", "preprocessor", "gateway")}
    peers = {f"{role}_peers": f"127.0.0.1:{port}" for role, port in ports.items()}
    cached = {"redis_url": redis_url}
    options = {
        "encoder": cached | {"encoder_threads": 1},
        "decoder": cached | {"decoder_threads": 1} | decoder,
        "preprocessor": cached | {"decode_workers": 1, "encoder_peers": peers["encoder_peers"]},
        "gateway": {name: peers[name] for name in ("preprocessor_peers", "decoder_peers")},
    }

    def start(role):
        metrics = {} if role == "gateway" else {"metrics_port": free_port()}
        shared = {"log_format": "text", "encoder_impl": "vllm"}
        words = flags(port=ports[role], **shared, **metrics, **options[role])

        def serve():
            sys.argv = ["chiasm", role, str(model), *words]
            main()

        running.callback(_kill, process := _start(serve, logs / f"{role}.log"))
        return process

    def is_ready():
        for role, process in services.items():
            if not process.is_alive():
                lines = (logs / f"{role}.log").read_text().strip().splitlines()
                complaints = [line for line in lines if line.startswith("chiasm: ")]
                raise Failed((complaints or lines)[-1].removeprefix("chiasm: "))
        time.sleep(0.2)
        return stack.is_ready()

    with ExitStack() as running:
        services = {role: start(role) for role in ports}
        stack = ForkedStack(model, ports["gateway"])
        wait_until(is_ready, START_TIMEOUT_S, "the services")
        yield stack
