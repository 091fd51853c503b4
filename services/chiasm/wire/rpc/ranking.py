"""Which of a pool's peers is the best for a call."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from blake3 import blake3

from chiasm.wire.rpc.peer import Peer

# A peer is slow if it takes this many times as long as the quickest, and long enough to matter.
SLOW_FACTOR, SLOW_CALL_S = 4, 0.5
# An engine keeps its conversations until it carries this much more than the average.
CROWDED_FACTOR, CROWDED_SLACK = 1.25, 4

Ranking: TypeAlias = Callable[[], Sequence[Peer]]  # gives ready peers, the best first


def by_affinity(peers: Sequence[Peer], key: bytes) -> list[Peer]:
    """Ranks the peers for a key by rendezvous hashing.

    All callers get the same order, and a change of peers moves as few keys as possible. Peers are
    hashed by instance id, since callers may reach them at different addresses.
    """
    return sorted(
        peers, key=lambda peer: blake3(key + peer.description.instance_id.encode()).digest()
    )


def slow_last(peers: Sequence[Peer]) -> list[Peer]:
    """Moves slow peers to the end, unless the quickest is so busy that it would be no faster."""
    costs = {peer: cost for peer in peers if (cost := peer.speed.seconds_per_work)}
    if len(costs) < 2:
        return list(peers)
    quickest = min(costs, key=costs.__getitem__)

    def is_worse(peer: Peer) -> bool:
        ratio = costs.get(peer, 0) / costs[quickest]
        is_slow = ratio > SLOW_FACTOR and peer.speed.seconds_per_call > SLOW_CALL_S
        return is_slow and ratio * (peer.calls.count + 1) > quickest.calls.count + 1

    return sorted(peers, key=is_worse)


def crowded_above(loads: Sequence[int]) -> float:
    """The load beyond which an engine's prefix cache is not worth its queue."""
    return CROWDED_FACTOR * sum(loads) / len(loads) + CROWDED_SLACK
