"""The source entries that this preprocessor has used last, for when Redis has lost them.

Without its entry a file looks new, and would be encoded though the prefix cache covers it.
"""

from collections import OrderedDict
from collections.abc import Iterable

from chiasm.cache.store import SourceEntry

MAX_UNITS = 16384  # about 10 MiB of entries


class RecentSources:
    def __init__(self, max_units: int = MAX_UNITS) -> None:
        self._entries: OrderedDict[bytes, SourceEntry] = OrderedDict()  # the oldest first
        self._room = max_units

    def get(self, keys: Iterable[bytes]) -> dict[bytes, SourceEntry]:
        found = {key: self._entries[key] for key in keys if key in self._entries}
        for key in found:
            self._entries.move_to_end(key)
        return found

    def put(self, key: bytes, entry: SourceEntry) -> None:
        if replaced := self._entries.pop(key, None):
            self._room += len(replaced.unit_keys)
        self._entries[key] = entry
        self._room -= len(entry.unit_keys)
        while self._room < 0:
            _, oldest = self._entries.popitem(last=False)
            self._room += len(oldest.unit_keys)
