"""Two or three faults at a time, under load, on two of each service with mutual TLS.

Every request must end in transformers' answer, or in an error that says to try again. While each
pool keeps a healthy replica, the SDK's own retries must get every call through.
"""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import openai
import pytest
import trustme

from tests.support.certificates import write_certificate
from tests.support.processes import RedisServer, wait_until
from tests.support.proxy import proxy_to
from tests.system.pools.conftest import Cluster, total

SECONDS = int(os.environ.get("CHAOS_SECONDS", 60))
SEED = int(os.environ.get("CHAOS_SEED", 1))
RETRYABLE = {"overloaded", "unavailable", "stream_interrupted"}

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(SECONDS + 900)]


class Faults:
    """Each is a block, and lasts until the block ends."""

    def __init__(self, cluster, servers, address, rotate):
        self.cluster, self.servers, self.address, self.new_certificate = (
            cluster,
            servers,
            address,
            rotate,
        )
        self.services = [*cluster.preprocessors, *cluster.encoders, *cluster.decoders]

    def on_services(self):
        return [self.kill, self.drain, self.freeze, self.slow]

    def on_the_rest(self):
        return [self.flush, self.failover, self.slow_redis, self.rotate]

    @contextmanager
    def kill(self, service):
        service.kill()
        yield

    @contextmanager
    def drain(self, service):
        service.process.terminate()
        yield

    def freeze(self, service):
        return service.frozen()

    def slow(self, service):
        return service.slowed()

    @contextmanager
    def flush(self):
        self.servers[0].client.flushall()
        yield

    @contextmanager
    def failover(self):
        self.servers.reverse()
        primary, former = self.servers
        primary.client.replicaof("NO", "ONE")
        former.client.replicaof("127.0.0.1", primary.port)
        self.address.target = primary.port
        yield

    @contextmanager
    def slow_redis(self):
        self.address.delay_s = 0.6
        yield
        self.address.delay_s = 0

    @contextmanager
    def rotate(self):
        self.new_certificate()
        yield

    def restart_the_dead(self):
        for service in self.services:
            if service.process.poll() is not None:
                service.kill()
                service.start()

    def wait_until_all_are_back(self):
        deadline = time.monotonic() + 300
        for service in self.services:
            wait_until(
                lambda service=service: self.restart_the_dead() or service.is_ready(),
                deadline - time.monotonic(),
                service.process.args,
            )


@pytest.mark.parametrize(
    "spare", [False, pytest.param(True, marks=pytest.mark.large)], ids=["any", "one of each spared"]
)
def test_every_request_ends_in_its_answer_or_a_retryable_error(tiny, reference, tmp_path, spare):
    choices, dealt = random.Random(SEED), Counter()
    rotate = partial(write_certificate, tmp_path / "tls", trustme.CA())
    with ExitStack() as running:
        start = running.enter_context
        servers = [start(RedisServer("--dir", tmp_path)) for _ in range(2)]
        address = start(proxy_to(servers[0].port))
        servers[0].url = address.url
        cluster = Cluster(
            tiny("smolvlm"), reference("smolvlm"), running, servers[0], peer_tls_dir=rotate()
        )
        cluster.mend()
        if spare:
            cluster.gateway.client.max_retries = openai.DEFAULT_MAX_RETRIES
        faults, deck = Faults(cluster, servers, address, rotate), []
        with cluster.load() as load:
            end = time.monotonic() + SECONDS
            while time.monotonic() < end or len(dealt) < 8:
                if len(deck) < 2:  # dealt from a deck, so that a short run has every kind
                    deck = [*faults.on_services(), *faults.on_the_rest()]
                    choices.shuffle(deck)
                hand = [deck.pop() for _ in range(min(len(deck), choices.choice([2, 3])))]
                victims = choices.sample(faults.services, len(hand))
                if spare:
                    pools = [cluster.preprocessors, cluster.encoders, cluster.decoders]
                    victims = [choices.choice(pool) for pool in choices.sample(pools, len(hand))]
                with ExitStack() as active:
                    for fault, victim in zip(hand, victims, strict=True):
                        on_service = fault in faults.on_services()
                        active.enter_context(fault(victim) if on_service else fault())
                        dealt[fault.__name__] += 1
                    time.sleep(choices.uniform(2, 10))
                faults.restart_the_dead()
                if spare:
                    faults.wait_until_all_are_back()
                    cluster.mend()
                # Or no decoder would ever finish starting, and errors would be all that is tested.
                wait_until(
                    lambda: (
                        faults.restart_the_dead() or any(d.is_ready() for d in cluster.decoders)
                    ),
                    300,
                )
        faults.wait_until_all_are_back()
        cluster.mend()
        errors = Counter(getattr(e, "code", e) for e in [*load.failures, *load.interrupted])
        print(f"\n{load.num_done} requests; errors {dict(errors)}; faults {dict(dealt)}")
        assert errors.keys() <= (set() if spare else RETRYABLE)
        assert load.num_done - errors.total() > SECONDS / 2
        wait_until(
            lambda: total([cluster.gateway, *faults.services], "chiasm_budget_used") == 0, 60
        )
        with cluster.load() as afterwards:
            pass
        assert afterwards.failures == afterwards.interrupted == []
