"""Two of each service, with real engines, and load to run against them."""

import itertools
import threading
import time
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.support.photos import noise, user
from tests.support.processes import Gateway, RedisServer, Service, wait_until

# So little KV cache and embedding cache that long answers are preempted.
TIGHT_ENGINE = "--num-gpu-blocks-override 40 --max-num-batched-tokens 128 --max-num-seqs 16"


class Cluster:
    def __init__(self, model, reference, running, redis=None, **everywhere):
        self.model, start = model, running.enter_context
        self.redis = redis or start(RedisServer())
        shared = {"redis_url": self.redis.url, "redis_timeout": 1} | everywhere

        def pair(role, **options):
            return [start(Service(role, model, **shared, **options)) for _ in range(2)]

        self.decoders = pair(
            "decoder",
            max_model_len=1024,
            # With this flag vLLM wraps its queues, which must still keep the tenants' order.
            engine_args=f"{TIGHT_ENGINE} --enable-logging-iteration-details",
            max_sequences=24,
            decoder_threads=1,
            stall_timeout=10,
        )
        self.encoders = pair("encoder", encoder_threads=1)
        self.preprocessors = pair(
            "preprocessor", encoder_peers=addresses(self.encoders), decode_workers=1
        )
        self.peers = {
            "preprocessor_peers": addresses(self.preprocessors),
            "decoder_peers": addresses(self.decoders),
        }
        self.gateway = start(Gateway(model, resizer="pillow", **self.peers, **everywhere))
        self.cases = make_cases(reference)

    def mend(self):
        """Starts whatever a test has ended, at its old address, and waits until it is in use."""
        everything = [self.redis, *self.decoders, *self.encoders, *self.preprocessors, self.gateway]
        for process in everything:
            if process.process.poll() is not None:
                process.kill()
                process.start()
        for process in everything:
            process.wait_ready()
        wait_until(lambda: self.gateway.metric("chiasm_peers", state="ready") == 4)
        wait_until(lambda: total(self.preprocessors, "chiasm_peers", state="ready") == 4)
        wait_until(lambda: total(everything[1:-1], "chiasm_cache_up") == 6)

    def load(self):
        return under_load(Load(self))


def make_cases(reference):
    """Messages, each with transformers' answer."""
    cases = []
    for seed in range(8):
        parts = [noise((120, 90), seed), "What is this?"]
        answer = reference.answer(("user", *parts), split=False, max_tokens=12)[1]
        cases.append((user(*parts, detail="low"), answer))
    return cases


@contextmanager
def under_load(load):
    """Four clients, without retries, asking about new and known images, streamed and not."""
    threads = [threading.Thread(target=load.run) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        load.wait_for(8)
        yield load
        load.wait_for(16)
    finally:
        load.stopping = True
        for thread in threads:
            thread.join()


class Load:
    numbers = itertools.count()

    def __init__(self, cluster):
        self.cluster, self.stopping = cluster, False
        self.num_done, self.failures, self.interrupted = 0, [], []

    def wait_for(self, count):
        goal = self.num_done + count
        wait_until(lambda: self.num_done >= goal, 90, "requests to finish")

    def run(self):
        for _ in range(50_000):
            if self.stopping:
                return
            failed = len(self.failures)
            self.ask(next(self.numbers))
            time.sleep(0.5 * (len(self.failures) > failed))  # as a client that backs off
            self.num_done += 1

    def ask(self, number):
        message, expected = self.cluster.cases[number % len(self.cluster.cases)]
        options = {"max_tokens": 12, "extra": {"cache_salt": str(number) if number % 3 else ""}}
        tokens = []
        try:
            if number % 5 < 2:
                for chunk in self.cluster.gateway.chat(message, stream=True, **options):
                    tokens += getattr(chunk.choices[0], "token_ids", [])
            else:
                tokens = self.cluster.gateway.chat(message, **options).choices[0].token_ids
        except openai.APIError as error:
            began = tokens and error.code == "stream_interrupted"
            (self.interrupted if began else self.failures).append(error)
            expected = expected[: len(tokens)]
        if tokens != expected:
            self.failures.append(f"request {number} got {tokens}, not {expected}")


def addresses(services):
    return ",".join(service.address for service in services)


def total(services, name, **labels):
    return sum(service.metric(name, **labels) for service in services)


@pytest.fixture(scope="package")
def running_cluster(tiny, reference):
    with ExitStack() as running:
        yield Cluster(tiny("smolvlm"), reference("smolvlm"), running)


@pytest.fixture
def cluster(running_cluster):
    running_cluster.mend()
    return running_cluster
