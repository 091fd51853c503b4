"""Entries in Redis.

    chiasm:V:unit:KEY         the checksum of the embedding, which also names its parts
    chiasm:V:part:CHECKSUM:N  the Nth mebibyte of the embedding
    chiasm:V:source:KEY       a checksum, then a file's layout and unit keys as JSON

Parts are named by content and the header is written last, because two encoders' results for one
key can differ in the last bit and must never be mixed. Each checksum covers the entry's key.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from blake3 import blake3
from prometheus_client import Counter

from chiasm.cache.connection import CacheDown, Command, RedisConnection
from chiasm.cache.keys import FORMAT_VERSION
from chiasm.runtime.concurrency import in_thread_if_large
from chiasm.runtime.digest import digest, start_digest
from chiasm.runtime.settings import MIB, CacheSettings
from chiasm.wire.types import Embedding, Layout, Run, Splice, TensorSpec, UnitShape

BYTES = Counter("chiasm_cache_bytes", "Embedding bytes moved to or from Redis.", ["direction"])
DAMAGED = Counter("chiasm_cache_damaged_entries", "Entries that failed their checksum.")
for _direction in ("read", "write"):
    BYTES.labels(_direction)

PREFIX = f"chiasm:{FORMAT_VERSION}"
CHECKSUM_BYTES = 32
PART_BYTES = MIB  # small enough that no command blocks Redis
CALL_BYTES = 4 * MIB  # the most that one Redis pipeline moves
PARTS_PER_CALL = CALL_BYTES // PART_BYTES


@dataclass(frozen=True)
class SourceEntry:
    layout: Layout
    unit_keys: tuple[bytes, ...]


class CacheStore:
    """Stores embeddings and files' layouts. A Redis fault or a damaged entry is a miss."""

    def __init__(self, redis: RedisConnection, settings: CacheSettings) -> None:
        self._redis = redis
        self._ttl_s = settings.cache_ttl
        self._max_entry_bytes = settings.cache_max_entry_bytes

    async def put_unit(self, key: bytes, embedding: Embedding) -> bool:
        """Returns whether the embedding was stored."""
        data = embedding.data
        if data.nbytes > min(self._max_entry_bytes, self._redis.maxmemory // 4):
            return False
        checksum = await in_thread_if_large(data.nbytes, _checksum, key, embedding)
        writes: list[Command] = [
            ("SET", name, data[start : start + PART_BYTES], "EX", self._ttl_s)
            for name, start in _parts(checksum, data.nbytes)
        ]
        step = PARTS_PER_CALL
        calls = [writes[start : start + step] for start in range(0, len(writes), step)]
        calls.append([("SET", _unit_name(key), checksum, "EX", self._ttl_s)])
        try:
            for call in calls:
                if any(isinstance(reply, Exception) for reply in await self._redis.run(call)):
                    return False
        except CacheDown:
            return False
        BYTES.labels("write").inc(data.nbytes)
        return True

    async def get_units(self, specs: Mapping[bytes, TensorSpec]) -> dict[bytes, Embedding]:
        """The embeddings that are present, whole and of the given shape."""
        found: dict[bytes, Embedding] = {}
        for key, spec in specs.items():
            data = bytearray()
            if await self.read_unit(key, spec, data.extend):
                found[key] = Embedding(spec, memoryview(data))
        return found

    async def read_unit(self, key: bytes, spec: TensorSpec, write: Callable[[bytes], None]) -> bool:
        """Passes the embedding's parts to `write` in order. Returns whether all were present and
        matched the checksum; if not, the caller must discard what was written."""
        hasher = _start_checksum(key, spec)
        try:
            if (checksum := (await self._checksums([key])).get(key)) is None:
                return False
            parts = _parts(checksum, spec.num_bytes)
            # The calls run one at a time, so that a large unit leaves connections for other units.
            for first in range(0, len(parts), PARTS_PER_CALL):
                call = parts[first : first + PARTS_PER_CALL]
                replies = await self._redis.read([name for name, _ in call], self._ttl_s)
                for (_, start), part in zip(call, replies, strict=True):
                    size = min(PART_BYTES, spec.num_bytes - start)
                    if not isinstance(part, bytes) or len(part) != size:
                        return False
                    hasher.update(part)
                    write(part)
        except CacheDown:
            return False
        if hasher.digest() != checksum:
            DAMAGED.inc()
            return False
        BYTES.labels("read").inc(spec.num_bytes)
        return True

    async def present_units(self, specs: Mapping[bytes, TensorSpec]) -> set[bytes]:
        """The units whose every part exists. Renews their expiry without reading them."""
        try:
            checksums = await self._checksums(list(specs))
            parts = [
                (key, name)
                for key, checksum in checksums.items()
                for name, _ in _parts(checksum, specs[key].num_bytes)
            ]
            renewed = await self._redis.run([("EXPIRE", name, self._ttl_s) for _, name in parts])
        except CacheDown:
            return set()
        lost = {key for (key, _), reply in zip(parts, renewed, strict=True) if reply != 1}
        return checksums.keys() - lost

    async def put_source(self, key: bytes, entry: SourceEntry) -> None:
        layout, keys = entry.layout, [unit.hex() for unit in entry.unit_keys]
        body = json.dumps(
            [
                layout.texts,
                [[*vars(unit).values()] for unit in layout.units],
                layout.units_per_page,
                keys,
            ]
        )
        value = digest(key, body) + body.encode()
        with suppress(CacheDown):
            await self._redis.run([("SET", _source_name(key), value, "EX", self._ttl_s)])

    async def get_sources(self, keys: Sequence[bytes]) -> dict[bytes, SourceEntry]:
        try:
            values = await self._redis.read(list(map(_source_name, keys)), self._ttl_s)
        except CacheDown:
            return {}
        found = {}
        for key, value in zip(keys, values, strict=True):
            if not isinstance(value, bytes):
                continue
            checksum, body = value[:CHECKSUM_BYTES], value[CHECKSUM_BYTES:]
            if checksum != digest(key, body):
                DAMAGED.inc()
                continue
            texts, shapes, units_per_page, unit_keys = json.loads(body)
            units = tuple(_unit_shape(*shape) for shape in shapes)
            layout = Layout(tuple(texts), units, tuple(units_per_page))
            found[key] = SourceEntry(layout, tuple(map(bytes.fromhex, unit_keys)))
        return found

    async def _checksums(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        headers = await self._redis.read(list(map(_unit_name, keys)), self._ttl_s)
        return {
            key: header
            for key, header in zip(keys, headers, strict=True)
            if isinstance(header, bytes) and len(header) == CHECKSUM_BYTES
        }


def _unit_shape(*fields: Any) -> UnitShape:
    """From JSON, which has lists for tuples."""
    shape = UnitShape(*fields[:-1])
    if fields[-1] is None:
        return shape
    runs, *others = fields[-1]
    return replace(shape, splice=Splice(tuple(Run(*run) for run in runs), *others))


def _checksum(key: bytes, embedding: Embedding) -> bytes:
    return _start_checksum(key, embedding.spec).update(embedding.data).digest()


def _start_checksum(key: bytes, spec: TensorSpec) -> blake3:
    shape = f"({spec.num_rows}, {spec.width}, '{spec.dtype}')"
    return start_digest(key, shape, last_field_bytes=spec.num_bytes)


def _unit_name(key: bytes) -> str:
    return f"{PREFIX}:unit:{key.hex()}"


def _source_name(key: bytes) -> str:
    return f"{PREFIX}:source:{key.hex()}"


def _parts(checksum: bytes, num_bytes: int) -> list[tuple[str, int]]:
    """Each part's name and first byte."""
    return [
        (f"{PREFIX}:part:{checksum.hex()}:{index}", start)
        for index, start in enumerate(range(0, num_bytes, PART_BYTES))
    ]
