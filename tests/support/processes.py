"""Real Redis servers and real Chiasm processes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import httpx
import openai
import psutil
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from chiasm.runtime.host.machine import free_port
from chiasm.runtime.settings import CPU_OPERATORS
from chiasm.tools.launcher.children import find_redis_server

CHIASM = str(Path(sys.executable).with_name("chiasm"))
START_TIMEOUT_S = 400


def wait_until(condition, timeout_s=30, what="the condition"):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def users_environment(changes=None):
    return {k: v for k, v in os.environ.items() if k != CPU_OPERATORS} | (changes or {})


def run_chiasm(*arguments, timeout=300, program=CHIASM, **options):
    command = [program, *map(str, arguments)]
    options.setdefault("env", users_environment())
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def flags(**options):
    return [
        word
        for name, value in options.items()
        for word in [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    ]


class Process:
    """A child in a process group of its own, which is killed at the end of a `with` block."""

    def __init__(self, command, env=None):
        self._command, self._env = command, users_environment(env)
        self._log = tempfile.NamedTemporaryFile(prefix="chiasm-test-", suffix=".log")  # noqa: SIM115
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command, env=self._env, stdout=self._log, stderr=self._log, start_new_session=True
        )

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            return self.is_ready()

        wait_until(ready, START_TIMEOUT_S, self._command)
        return self

    def signal_all(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_all(signal.SIGCONT)

    @contextmanager
    def slowed(self, share=0.07):
        """Lets it run for only this share of the time."""

        def throttle():
            while not done.is_set():
                with self.frozen():
                    done.wait(0.3 * (1 - share))
                done.wait(0.3 * share)

        done = threading.Event()
        (thread := threading.Thread(target=throttle)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure or "PYTEST_VERSION" in os.environ:  # pytest shows this only if the test failed
            print(self.log[-20000:])
        self._log.close()


class RedisServer(Process):
    def __init__(
        self, *extra, maxmemory="256mb", policy="allkeys-lru", program=None, **client_options
    ):
        program = program or find_redis_server()
        assert program, "redis-server is missing; `make test` installs it"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, retry=None, **client_options)
        options = flags(bind="127.0.0.1", port=self.port, save="", maxmemory=maxmemory)
        super().__init__([program, *options, "--maxmemory-policy", policy, *map(str, extra)])
        self.wait_ready()

    def is_ready(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


class Metrics:
    def metrics(self):
        text = httpx.get(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=30).text
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    def metric(self, name, **labels):
        """Summed over the series that have these labels. A metric with none is an error."""
        values = [
            sample.value
            for sample in self.metrics()
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no {name} {labels}"
        return sum(values)

    @contextmanager
    def growth(self, name, **labels):
        """Yields a function that gives the metric's growth since the start of the block."""
        before = self.metric(name, **labels)
        yield lambda: self.metric(name, **labels) - before


class Service(Process, Metrics):
    """A preprocessor, an encoder or a decoder."""

    def __init__(self, role, /, model, env=None, program=CHIASM, prefix=(), **options):
        self.port, self.metrics_port = options.pop("port", free_port()), free_port()
        self.address = f"{options.get('host', '127.0.0.1')}:{self.port}"
        ports = flags(port=self.port, metrics_port=self.metrics_port)
        self._probed = self.address
        if "peer_tls_dir" in options:
            options["probe_port"] = free_port()
            self._probed = f"127.0.0.1:{options['probe_port']}"
        super().__init__([*prefix, program, role, str(model), *ports, *flags(**options)], env)

    def health(self, service=""):
        with grpc.insecure_channel(self._probed) as channel, suppress(grpc.RpcError):
            request = health_pb2.HealthCheckRequest(service=service)
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=2).status
            return health_pb2.HealthCheckResponse.ServingStatus.Name(status)

    def is_ready(self):
        time.sleep(0.1)
        return self.health() == "SERVING"


class Gateway(Process, Metrics):
    command = "gateway"

    def __init__(self, model, env=None, program=CHIASM, prefix=(), **options):
        self.model = str(model)
        self.port = self.metrics_port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.http = httpx.Client(base_url=self.url, timeout=300)
        models = [] if "models" in options else [self.model]
        command = [*prefix, program, self.command, *models, *flags(port=self.port, **options)]
        super().__init__(command, env)

    def is_ready(self):
        time.sleep(0.1)
        with suppress(httpx.TransportError):
            return self.http.get("/ready").status_code == 200

    def wait_for_decoders(self, count=1):
        """For a gateway that has no preprocessor, and so never turns ready."""

        def found():
            with suppress(httpx.TransportError):
                return self.metric("chiasm_peers", role="decoder", state="ready") == count

        wait_until(found, 60)

    def async_client(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def chat(self, *messages, extra=None, **options):
        """Greedy, 16 tokens and with token ids, unless told otherwise."""
        return self.client.chat.completions.create(
            **{"model": self.model, "temperature": 0, "max_tokens": 16} | options,
            messages=messages,
            extra_body={"return_token_ids": True} | (extra or {}),
        )


class Serve(Gateway):
    command = "serve"

    def is_ready(self):
        time.sleep(0.2)
        return "Chiasm is ready" in self.log

    def child(self, role):
        (found,) = [
            p for p in psutil.Process(self.process.pid).children() if p.cmdline()[-1] == role
        ]
        return found


@contextmanager
def unfinished_upload(gateway, key="none", length=100):
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\n"
        client.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode())
        yield client


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))
