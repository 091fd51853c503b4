"""The source entries that this preprocessor has used last, for when Redis has lost them.

Without its entry a file looks new, and would be encoded though the prefix cache covers it.
"""

from collections.abc import Iterable

from cachetools import LRUCache

from chiasm.cache.store import SourceEntry

MAX_UNITS = 16384  # about 10 MiB of entries


class RecentSources:
    def __init__(self, max_units: int = MAX_UNITS) -> None:
        self._entries = LRUCache[bytes, SourceEntry](max_units, lambda entry: len(entry.unit_keys))

    def get(self, keys: Iterable[bytes]) -> dict[bytes, SourceEntry]:
        return {key: self._entries[key] for key in keys if key in self._entries}

    def put(self, key: bytes, entry: SourceEntry) -> None:
        if len(entry.unit_keys) <= self._entries.maxsize:  # LRUCache raises for a larger one
            self._entries[key] = entry
