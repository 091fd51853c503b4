"""Entries in Redis.

    chiasm:V:unit:KEY         the checksum of the embedding, which also names its parts
    chiasm:V:part:CHECKSUM:N  the Nth mebibyte of the embedding
    chiasm:V:source:KEY       a checksum, then a file's layout and unit keys as JSON

Parts are named by content and the header is written last, because two encoders' results for one
key can differ in the last bit and must never be mixed. Each checksum covers the entry's key.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass

from prometheus_client import Counter

from chiasm.cache.connection import CacheDown, Command, RedisConnection
from chiasm.cache.keys import FORMAT_VERSION, digest
from chiasm.concurrency import off_loop
from chiasm.settings import MIB, CacheSettings
from chiasm.units import Embedding, Layout, TensorSpec, UnitShape

BYTES = Counter("chiasm_cache_bytes", "Embedding bytes moved to or from Redis.", ["direction"])
DAMAGED = Counter("chiasm_cache_damaged_entries", "Entries that failed their checksum.")

PREFIX = f"chiasm:{FORMAT_VERSION}"
CHECKSUM_BYTES = 32
PART_BYTES = MIB  # small enough that no command blocks Redis
CALL_BYTES = 4 * MIB  # what one pipeline moves


@dataclass(frozen=True)
class SourceEntry:
    layout: Layout
    unit_keys: tuple[bytes, ...]


class CacheStore:
    """No method raises for a fault of Redis: what cannot be read or trusted is a miss."""

    def __init__(self, redis: RedisConnection, settings: CacheSettings) -> None:
        self._redis = redis
        self._ttl_s = settings.cache_ttl
        self._max_entry_bytes = settings.cache_max_entry_bytes

    async def put_unit(self, key: bytes, embedding: Embedding) -> bool:
        """Returns whether the embedding was stored."""
        data = embedding.data
        if data.nbytes > min(self._max_entry_bytes, self._redis.maxmemory // 4):
            return False
        checksum = await off_loop(data.nbytes, _checksum, key, embedding)
        writes: list[Command] = [
            ("SET", name, data[start : start + PART_BYTES], "EX", self._ttl_s)
            for name, start in _parts(checksum, data.nbytes)
        ]
        step = CALL_BYTES // PART_BYTES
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
        with suppress(CacheDown):
            checksums = await self._checksums(list(specs))
            buffers = {key: bytearray(specs[key].num_bytes) for key in checksums}
            calls: list[list[tuple[bytes, str, memoryview]]] = []
            room = 0
            for key, buffer in buffers.items():
                for name, start in _parts(checksums[key], len(buffer)):
                    target = memoryview(buffer)[start : start + PART_BYTES]
                    if len(target) > room:
                        calls.append([])
                        room = CALL_BYTES
                    calls[-1].append((key, name, target))
                    room -= len(target)
            evicted: set[bytes] = set()
            # One call at a time, so that a large request leaves connections for the others.
            for call in calls:
                parts = await self._redis.run([self._read(name) for _, name, _ in call])
                for (key, _, target), part in zip(call, parts, strict=True):
                    if isinstance(part, bytes) and len(part) == len(target):
                        target[:] = part
                    else:
                        evicted.add(key)
            for key in buffers.keys() - evicted:
                embedding = Embedding(specs[key], memoryview(buffers[key]))
                if checksums[key] == await off_loop(len(buffers[key]), _checksum, key, embedding):
                    BYTES.labels("read").inc(len(buffers[key]))
                    found[key] = embedding
                else:
                    DAMAGED.inc()
        return found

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
        body = json.dumps([*astuple(entry.layout), [unit.hex() for unit in entry.unit_keys]])
        value = digest(key, body) + body.encode()
        with suppress(CacheDown):
            await self._redis.run([("SET", _source_name(key), value, "EX", self._ttl_s)])

    async def get_sources(self, keys: Sequence[bytes]) -> dict[bytes, SourceEntry]:
        try:
            values = await self._redis.run([self._read(_source_name(key)) for key in keys])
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
            texts, shapes, unit_keys = json.loads(body)
            layout = Layout(tuple(texts), tuple(UnitShape(*shape) for shape in shapes))
            found[key] = SourceEntry(layout, tuple(map(bytes.fromhex, unit_keys)))
        return found

    async def _checksums(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        headers = await self._redis.run([self._read(_unit_name(key)) for key in keys])
        return {
            key: header
            for key, header in zip(keys, headers, strict=True)
            if isinstance(header, bytes) and len(header) == CHECKSUM_BYTES
        }

    def _read(self, name: str) -> Command:
        return ("GETEX", name, "EX", self._ttl_s)


def _checksum(key: bytes, embedding: Embedding) -> bytes:
    return digest(key, repr(astuple(embedding.spec)), embedding.data)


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
