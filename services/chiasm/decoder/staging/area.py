"""The staging area: embeddings in shared memory, one copy each, for as long as someone holds them.

Whatever touches an embedding's bytes runs on the staging thread, which has its own event loop and
Redis connection. So the loop that streams tokens never waits for a copy or a checksum.

Each embedding's shape and values are checked, since vLLM checks neither: a wrong width kills the
engine, and a NaN makes it emit token 0 without end.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import uvloop

from chiasm.cache.connection import RedisConnection
from chiasm.cache.store import CacheStore
from chiasm.decoder.staging.shared_memory import SharedTensor
from chiasm.decoder.staging.spans import PromptUnit
from chiasm.runtime.settings import CacheSettings


@dataclass(eq=False)
class Slot:
    """The place of one unit's embedding."""

    tensor: SharedTensor | None = None  # set once it is complete and checked
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    # One holder at a time takes each way to it. A slow gateway must not hold up a read from Redis.
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    receiving: asyncio.Lock = field(default_factory=asyncio.Lock)
    num_holders: int = 0


class StagingArea:
    """The slots, by unit name. The engine's window bounds their size."""

    def __init__(self, thread_loop: asyncio.AbstractEventLoop, store: CacheStore) -> None:
        self._thread_loop = thread_loop
        self._store = store
        self._slots: dict[str, Slot] = {}
        self.num_bytes = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: CacheSettings) -> AsyncIterator["StagingArea"]:
        loop = uvloop.new_event_loop()
        threading.Thread(target=loop.run_forever, name="staging", daemon=True).start()
        store: concurrent.futures.Future[CacheStore] = concurrent.futures.Future()

        async def keep_connected() -> None:
            async with RedisConnection.open(settings) as redis:
                store.set_result(CacheStore(redis, settings))
                await asyncio.Future()

        connection = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(keep_connected(), loop))
        try:
            outcomes: list[asyncio.Future[Any]] = [connection, asyncio.wrap_future(store)]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if connection.done():
                connection.result()  # raises the error in Redis's settings
            yield cls(loop, store.result())
        finally:
            connection.cancel()

    @contextmanager
    def hold(self, unit: PromptUnit) -> Iterator[Slot]:
        slot = self._slots.setdefault(unit.name, Slot())
        if not slot.num_holders:
            self.num_bytes += unit.spec.num_bytes
        slot.num_holders += 1
        try:
            yield slot
        finally:
            slot.num_holders -= 1
            if not slot.num_holders:
                del self._slots[unit.name]
                self.num_bytes -= unit.spec.num_bytes
                if slot.tensor:
                    self._submit(slot.tensor.close)

    @contextmanager
    def draft(self, unit: PromptUnit, slot: Slot) -> Iterator[SharedTensor]:
        """An empty tensor, which is dropped at the end of the block unless it was published."""
        tensor = SharedTensor(unit.name, unit.spec)
        try:
            yield tensor
        finally:
            if slot.tensor is not tensor:
                self._submit(tensor.close)

    async def publish(self, tensor: SharedTensor, slot: Slot) -> None:
        await self.run(tensor.check_finite)
        slot.tensor = slot.tensor or tensor
        slot.filled.set()

    async def fill_from_cache(self, unit: PromptUnit, slot: Slot) -> bool:
        """Returns whether the cache had the embedding."""
        with self.draft(unit, slot) as tensor:
            found = await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(self._read(unit, tensor), self._thread_loop)
            )
            if found:
                await self.publish(tensor, slot)
            return found

    async def run(self, work: Callable[[], None]) -> None:
        """Runs `work` on the staging thread, after all that was given to it before."""
        await asyncio.wrap_future(self._submit(work))

    async def _read(self, unit: PromptUnit, tensor: SharedTensor) -> bool:
        try:
            return await self._store.read_unit(unit.key, unit.spec, tensor.append)
        except ValueError:
            if tensor.is_closed:  # the read was given up, and a part was already on its way
                return False
            raise

    def _submit(self, work: Callable[[], None]) -> "concurrent.futures.Future[None]":
        async def call() -> None:
            work()

        return asyncio.run_coroutine_threadsafe(call(), self._thread_loop)
