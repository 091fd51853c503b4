"""The source entries that this preprocessor has used last, for when Redis has lost them.

Without its entry a file looks new, and would be encoded though the prefix cache covers it.

The entries are in SQLite's pages, because as Python objects they would lie among those of requests.
Python frees small objects' memory only in whole mebibytes, so an idle process would keep room for
both the entries and its largest burst of requests.
"""

import pickle
import sqlite3
from collections.abc import Iterable

from chiasm.cache.store import SourceEntry

MAX_UNITS = 16384  # about 7 MiB of entries

# A new row gets the highest rowid, so the lowest is the entry that was used longest ago.
SCHEMA = """
PRAGMA page_size = 65536;  -- few allocations, so that they pin little of malloc's heap
PRAGMA journal_mode = OFF;  -- or each write would first copy its pages
CREATE TABLE entries (key BLOB UNIQUE, num_units INTEGER, entry BLOB);
"""


class RecentSources:
    def __init__(self, max_units: int = MAX_UNITS) -> None:
        self._max_units = max_units
        self._num_units = 0
        self._table = sqlite3.connect(":memory:", isolation_level=None)
        self._table.executescript(SCHEMA)

    def get(self, keys: Iterable[bytes]) -> dict[bytes, SourceEntry]:
        found = {}
        for key in keys:
            if self.renew(key):
                rows = self._table.execute("SELECT entry FROM entries WHERE key = ?", (key,))
                found[key] = pickle.loads(*rows.fetchone())
        return found

    def renew(self, key: bytes) -> bool:
        """Marks the entry as just used. Returns whether there is one."""
        query = "UPDATE entries SET rowid = (SELECT max(rowid) FROM entries) + 1 WHERE key = ?"
        return self._table.execute(query, (key,)).rowcount > 0

    def put(self, key: bytes, entry: SourceEntry) -> None:
        if len(entry.unit_keys) > self._max_units:
            return
        self._remove(key)
        row = (key, len(entry.unit_keys), pickle.dumps(entry))
        self._table.execute("INSERT INTO entries VALUES (?, ?, ?)", row)
        self._num_units += len(entry.unit_keys)
        while self._num_units > self._max_units:
            oldest = self._table.execute("SELECT key FROM entries ORDER BY rowid LIMIT 1")
            self._remove(*oldest.fetchone())

    def _remove(self, key: bytes) -> None:
        rows = self._table.execute("SELECT num_units FROM entries WHERE key = ?", (key,))
        if row := rows.fetchone():
            self._table.execute("DELETE FROM entries WHERE key = ?", (key,))
            self._num_units -= row[0]
