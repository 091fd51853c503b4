"""The replicas of one service: their health, and a call's attempts on them.

A caller uses only peers whose protocol number, configuration, tokenizer and fingerprint match its
own. A call moves to another replica only if the first refused it or was lost, never for a fault of
the request or of a service further on.
"""

import asyncio
import logging
import re
from collections import Counter as Tally
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from typing import Literal, NamedTuple, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import REGISTRY, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from chiasm.runtime.concurrency import TaskGroup, first_of, in_background
from chiasm.runtime.errors import Overloaded, RequestError, Unavailable
from chiasm.wire.discovery.sources import discover
from chiasm.wire.rpc.options import PROTOCOL
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.ranking import Ranking
from chiasm.wire.rpc.status import peer_lost
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1 import peer_pb2

log = logging.getLogger(__name__)

SPILLS = Counter("chiasm_peer_spills", "Calls that a peer refused or lost.", ["role", "cause"])

T = TypeVar("T")
RETRY_INTERVAL_S = 0.2
HEARTBEAT_INTERVAL_S = 2
MAX_MISSED_HEARTBEATS = 2  # a single miss may be due to a pause of this process
TLS_FAULT = re.compile("handshake|certificate|peer name", re.IGNORECASE)
# A request gives up after losing this many peers, so that one which crashes its peers cannot take
# down the whole pool.
MAX_LOST_PEERS = 3


class Owner(NamedTuple):
    """The labels by which a gateway's metrics tell its models apart."""

    model: str = ""
    variant: str = ""


NO_OWNER = Owner()


class _PeerCounts(Collector):
    """Counts at each scrape, so that a pool's series end with the pool."""

    def __init__(self) -> None:
        self.pools: list[Pool] = []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        about, labels = "Known peers: ready, down or mismatched.", ["role", "state", *Owner._fields]
        gauge = GaugeMetricFamily("chiasm_peers", about, labels=labels)
        # While a variant takes over from its earlier settings, both have the same peers.
        for pool in {(pool.role, pool.owner): pool for pool in self.pools[::-1]}.values():
            states = Tally[str](peer.state for peer in pool.peers())
            for state in ("ready", "down", "mismatched"):
                gauge.add_metric([pool.role, state, *pool.owner], states[state])
        yield gauge


_COUNTS = _PeerCounts()
REGISTRY.register(_COUNTS)


class Pool:
    """Holds one channel to each peer, and watches its health."""

    def __init__(
        self,
        specs: Sequence[str],
        expected: peer_pb2.DescribeResponse,
        alike: Sequence[str] = (),
        tls: PeerTls | None = None,
        owner: Owner = NO_OWNER,
    ) -> None:
        """A peer is used only if it speaks our protocol, has every field that `expected` sets in
        its description, and agrees on the fields in `alike` with the peers already in use."""
        self.role, self.owner = expected.role, owner
        self._expected: dict[str, object] = {"protocol": PROTOCOL}
        self._expected |= {field.name: value for field, value in expected.ListFields()}
        self._alike = alike
        self._tls = tls
        self._sources = [discover(spec) for spec in specs]
        self._peers: dict[str, Peer] = {}
        self._ready: list[Peer] = []  # longest in service first
        self.has_been_ready = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Pool"]:
        _COUNTS.pools.append(self)
        try:
            async with in_background(self._follow_sources()):
                yield self
        finally:
            _COUNTS.pools.remove(self)
            for peer in self.peers():
                await peer.channel.close()

    def peers(self) -> list[Peer]:
        return list(self._peers.values())

    def ready(self) -> list[Peer]:
        return list(self._ready)

    def unavailable(self) -> Unavailable:
        if any(peer.state == "mismatched" for peer in self._peers.values()):
            return Unavailable(
                f"No {self.role} is ready with this model; some hold another, or are of another "
                "release."
            )
        return Unavailable(f"No {self.role} is ready.")

    @property
    def is_whole(self) -> bool:
        """Whether it has peers, and none is starting or down."""
        return bool(self._ready) and all(peer.state != "down" for peer in self._peers.values())

    def attempts(self, ranked: Ranking) -> Iterator[AbstractContextManager[Peer]]:
        """One attempt for each peer, the best first, and then the error of them all. They are
        ranked anew for each attempt, since one may have become ready meanwhile.

            for attempt in pool.attempts(ranked):
                with attempt as peer:
                    return await ask(peer)

        An attempt swallows only the error with which its own peer is overloaded or lost.
        """
        failure: RequestError = self.unavailable()
        num_lost = 0

        @contextmanager
        def attempt(peer: Peer) -> Iterator[Peer]:
            nonlocal failure, num_lost
            try:
                with peer.calls:
                    yield peer
            except (Overloaded, Unavailable) as error:
                if error.peer_role != self.role:
                    raise
                SPILLS.labels(self.role, error.default_code).inc()
                if isinstance(error, Unavailable):
                    num_lost += 1
                if not isinstance(failure, Overloaded):
                    failure = error.detached()

        tried: set[tuple[Peer, str]] = set()  # a peer that has restarted has another instance id
        while num_lost < MAX_LOST_PEERS:
            untried = (p for p in ranked() if (p, p.description.instance_id) not in tried)
            if not (best := next(untried, None)):
                break
            tried.add((best, best.description.instance_id))
            yield attempt(best)
        raise failure.detached()

    async def call(self, ranked: Ranking, attempt: Callable[[Peer], Awaitable[T]]) -> T:
        """Tries the peers in order, until one is neither overloaded nor lost."""
        attempts = self.attempts(ranked)
        while True:
            with next(attempts) as peer:
                return await attempt(peer)

    async def _follow_sources(self) -> None:
        listed: list[set[str]] = [set() for _ in self._sources]
        watchers: dict[str, asyncio.Task[None]] = {}

        async def follow(index: int) -> None:
            async for latest in self._sources[index]:
                listed[index] = latest
                addresses = set().union(*listed)
                for address in addresses - self._peers.keys():
                    peer = self._peers[address] = Peer(address, self._tls)
                    watchers[address] = group.start(self._keep_watching(peer))
                for address in self._peers.keys() - addresses:
                    watchers.pop(address).cancel()
                    peer = self._peers.pop(address)
                    self._set_state(peer, "down")
                    group.start(peer.retire())

        async with TaskGroup() as group:
            for index in range(len(self._sources)):
                group.start(follow(index))

    async def _keep_watching(self, peer: Peer) -> None:
        last_logged = ""
        while True:
            try:
                await first_of(self._watch(peer), self._until_silent(peer))
            except grpc.aio.AioRpcError as failure:
                details = failure.details() or ""
                if self._tls and TLS_FAULT.search(details) and details != last_logged:
                    log.error("no TLS with the %s at %s: %s", self.role, peer.address, details)
                    last_logged = details
            self._set_state(peer, "down")
            await asyncio.sleep(RETRY_INTERVAL_S)
            if not peer.calls.count:
                await peer.renew_credentials()

    async def _until_silent(self, peer: Peer) -> None:
        """Sends heartbeats until the peer's event loop hangs, then fails its calls. gRPC's own
        pings cannot detect that, since they are answered outside Python."""
        misses = 0
        while misses < MAX_MISSED_HEARTBEATS:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            try:
                await peer.describe()
                misses = 0
            except grpc.aio.AioRpcError as failure:
                if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    misses += 1
        for stream in peer.streams:
            stream.fail(peer_lost(self.role, f"The {self.role} has stopped answering."))

    async def _watch(self, peer: Peer) -> None:
        """Returns when the peer stops serving."""
        watch = peer.stub(health_pb2_grpc.HealthStub).Watch(health_pb2.HealthCheckRequest())
        try:
            async for update in watch:
                if update.status != health_pb2.HealthCheckResponse.SERVING:
                    return
                peer.description = await peer.describe()
                self._admit(peer)
        finally:
            watch.cancel()

    def _admit(self, peer: Peer) -> None:
        """Marks the peer ready if its description matches the pool's, and mismatched if not."""
        expected = dict(self._expected)
        if self._ready:
            expected |= {name: getattr(self._ready[0].description, name) for name in self._alike}
        for name, value in expected.items():
            if (actual := getattr(peer.description, name)) != value:
                where = f"the {self.role} at {peer.address}"
                log.error("not using %s: its %s is %s, not %s", where, name, actual, value)
                self._set_state(peer, "mismatched")
                return
        self._set_state(peer, "ready")

    def _set_state(self, peer: Peer, state: Literal["ready", "down", "mismatched"]) -> None:
        before, peer.state = peer.state, state
        if state != before:
            log.info("the %s at %s is %s", self.role, peer.address, state)
            if state == "ready":
                self._ready.append(peer)
                self.has_been_ready = True
            if before == "ready":
                self._ready.remove(peer)
                if not self._ready:  # with no peer in use, a mismatched one may now qualify
                    for other in [p for p in self._peers.values() if p.state == "mismatched"]:
                        self._admit(other)
