"""The layouts that vLLM's processor has given, kept in one process."""

from cachetools import LRUCache

from chiasm.wire.types import Layout

MAX_BYTES = 16 * 2**20
LAYOUT_BYTES, RUN_BYTES = 1024, 100  # roughly, as Python objects


def recent_layouts() -> LRUCache[bytes, Layout]:
    """By a hash of the fingerprint, the cache salt and a unit's shape."""
    return LRUCache(MAX_BYTES, _num_bytes)


def _num_bytes(layout: Layout) -> int:
    (unit,) = layout.units
    assert unit.splice
    size = len(unit.recipe) + len(unit.splice.fields) + RUN_BYTES * len(unit.splice.runs)
    return min(LAYOUT_BYTES + 2 * size, MAX_BYTES)
