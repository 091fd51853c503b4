"""Which of a data-parallel decoder's engines takes a call. Each has a prefix cache of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from chiasm.wire.rpc.ranking import crowded_above


class Ranks:
    def __init__(self, count: int) -> None:
        self._loads = [0] * count

    @contextmanager
    def taking(self, affinity: bytes, num_sequences: int) -> Iterator[int]:
        """Yields the rank that `affinity` names, or the least busy one if that is crowded."""
        loads = self._loads
        rank = int.from_bytes(affinity[:8]) % len(loads)
        if not affinity or loads[rank] > crowded_above(loads):
            rank = loads.index(min(loads))
        loads[rank] += num_sequences
        try:
            yield rank
        finally:
            loads[rank] -= num_sequences
