"""One of each service, around an engine with little room for anything, in each of its layouts."""

import itertools
import json
import socket
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from chiasm.runtime.host.machine import free_port
from tests.support import parity
from tests.support.encoders import held_back
from tests.support.engines import GPU_RUNNER, OWN_MACHINE, OWN_SHM
from tests.support.photos import noise
from tests.support.processes import Gateway, RedisServer, Service, wait_until
from tests.support.replies import CHAT

ROWS = 81  # in each image's one unit
UNIT_BYTES = ROWS * 128 * 4
BUDGET_UNITS = 4
CONTEXT = 1024
# KV cache for one context. The step's size also makes the engine's own cache hold just one unit.
CHUNKED = "--num-gpu-blocks-override 35 --max-num-batched-tokens 128 --max-num-seqs 8"
WHOLE = "--num-gpu-blocks-override 66 --block-size 16 --max-num-seqs 8"
ONE_UNIT = {"smolvlm": {"do_image_splitting": False}, "kimi-vl": {}}


@dataclass(frozen=True)
class Layout:
    family: str = "smolvlm"
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    nodes: int = 1
    answer_tokens: int = 12
    long_answer_tokens: int = 500  # enough to outlast another request's start

    @property
    def chunked(self):
        return self.family != "kimi-vl"


TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
LAYOUTS = {
    "one worker": Layout(),
    "gpu runner": Layout(
        env=GPU_RUNNER | {"VLLM_LOGGING_LEVEL": "INFO"}, answer_tokens=3, long_answer_tokens=60
    ),
    "kimi": Layout("kimi-vl"),
    "tensor parallel": Layout(options=TENSOR),
    "pipeline parallel": Layout(options=PIPELINE),
    "a stage on each node": Layout(options=PIPELINE, nodes=2),
    "one stage on two nodes": Layout(options=TENSOR, nodes=2),
}
IN_MAIN_SUITE = ("one worker",)
# CI has time for each kind of parallelism once: tensor on one node, and pipeline on two.
OUTSIDE_CI = ("pipeline parallel", "one stage on two nodes")


class Stack:
    _seeds = itertools.count()

    def __init__(self, layout, model, reference, running):
        self.layout, self.model, self.reference = layout, model, reference
        start = running.enter_context
        self.redis = start(RedisServer())
        master = f"--master-addr 127.0.0.1 --master-port {free_port()}"
        self.nodes = [start(self._node(rank, master)) for rank in range(layout.nodes)]
        self.decoder = self.nodes[0]
        self.encoder = start(Service("encoder", model, redis_url=self.redis.url, encoder_threads=1))
        self.preprocessor = start(self.another_preprocessor())
        self.gateway = start(self.another_gateway(self.preprocessor))

    def _node(self, rank, master):
        engine_args = CHUNKED if self.layout.chunked else WHOLE
        if self.layout.nodes > 1:
            engine_args += f" --nnodes {self.layout.nodes} --node-rank {rank} {master}"
        return Service(
            "decoder",
            self.model,
            env=self.layout.env,
            prefix=OWN_MACHINE if rank else OWN_SHM,
            redis_url=self.redis.url,
            max_model_len=CONTEXT,
            max_embedding_bytes=BUDGET_UNITS * UNIT_BYTES,
            max_prefill_tokens=4 * CONTEXT,
            max_sequences=32,
            embedding_timeout=20,
            decoder_threads=1,
            log_format="text",
            engine_args=engine_args,
            **self.layout.options,
        )

    def another_preprocessor(self, **options):
        usual = {"redis_url": self.redis.url, "encoder_peers": self.encoder.address}
        return Service("preprocessor", self.model, decode_workers=1, **usual | options)

    def another_gateway(self, *preprocessors, **options):
        return Gateway(
            self.model,
            resizer="pillow",
            preprocessor_peers=",".join(service.address for service in preprocessors),
            decoder_peers=self.decoder.address,
            **options,
        )

    def mend(self):
        for process in (self.redis, self.encoder):
            if process.process.poll() is not None:
                process.start()
        for process in (self.redis, *self.nodes, self.encoder, self.preprocessor, self.gateway):
            process.wait_ready()
        wait_until(lambda: self.preprocessor.metric("chiasm_peers", state="ready"))
        for service in (self.decoder, self.encoder, self.preprocessor):
            wait_until(lambda: service.metric("chiasm_cache_up"))  # noqa: B023

    def images(self, count):
        """Never seen before, and of ROWS rows in both families."""
        return [noise((252, 252), next(self._seeds)) for _ in range(count)]

    @property
    def options(self):
        return {"mm_processor_kwargs": ONE_UNIT[self.layout.family]}

    def ask(self, parts, max_tokens=None, gateway=None, **extra):
        max_tokens = max_tokens or self.layout.answer_tokens
        return parity.ask(gateway or self.gateway, parts, max_tokens, **self.options | extra)

    def check(self, reply, parts):
        parity.assert_matches(reply, self.reference, parts, **ONE_UNIT[self.layout.family])
        return reply

    def ask_and_check(self, parts, **options):
        return self.check(self.ask(parts, **options), parts)

    def held_back(self, image):
        return held_back(self.encoder, self.model, image)

    @contextmanager
    def abandoned(self, message, **fields):
        """A client that leaves at the end of the block."""
        body = json.dumps({"messages": [message]} | self.options | fields)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.gateway.port)) as client:
            client.sendall((head + body).encode())
            yield

    def used(self, budget):
        return self.decoder.metric("chiasm_budget_used", budget=budget)

    def staged_files(self):
        """What the system says that the decoder has staged, whatever its metrics say."""
        names = []
        for path in Path(f"/proc/{self.decoder.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                names.append(str(path.readlink()))
        return [name for name in names if name.startswith("/memfd:chiasm")]


def _suite_of(layout):
    if layout in IN_MAIN_SUITE:
        return []
    return [pytest.mark.large if layout in OUTSIDE_CI else pytest.mark.slow]


def with_layouts(*names):
    """Runs a module's tests in these layouts. By default, in all."""
    params = [pytest.param(name, marks=_suite_of(name)) for name in names or LAYOUTS]
    return pytest.mark.parametrize("running_stack", params, indirect=True)


@pytest.fixture(scope="package")
def running_stack(request, tiny, reference):
    layout = LAYOUTS[request.param]
    with ExitStack() as running:
        yield Stack(layout, tiny(layout.family), reference(layout.family), running)


@pytest.fixture
def stack(running_stack):
    """After every test the engine must be alive, and nothing may be left staged or held."""
    running_stack.mend()
    yield running_stack
    for service in (running_stack.decoder, running_stack.preprocessor, running_stack.gateway):
        wait_until(lambda: service.metric("chiasm_budget_used") == 0, what="empty budgets")  # noqa: B023
    wait_until(lambda: not running_stack.staged_files(), what="an empty staging area")
    assert running_stack.decoder.health() == "SERVING"
    assert "Traceback" not in running_stack.decoder.log + running_stack.gateway.log
