"""The queue in front of the tower."""

import asyncio
import math
import time
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from chiasm.encoder import metrics
from chiasm.encoder.interruptions import Interruptions
from chiasm.encoder.model import Pending, Unit
from chiasm.runtime.concurrency import gather
from chiasm.runtime.errors import RequestError
from chiasm.runtime.tenancy import LIVE_MEMORY_S, FairOrder, TenantShare, current_tenant
from chiasm.wire.types import Embedding


@dataclass(eq=False)
class _Waiting:
    unit: Unit
    num_patches: int
    result: "asyncio.Future[Embedding | RequestError]"
    since: float = field(default_factory=time.perf_counter)


@dataclass
class _Tenant:
    """One tenant's waiting units."""

    share: TenantShare
    place: float  # of its next unit, in the fair order
    number: int = field(default_factory=count().__next__)
    # By request, in round-robin order.
    queues: dict[str, deque[_Waiting]] = field(default_factory=dict)

    def rank(self) -> tuple[float, int]:
        return self.place, -self.number  # among equals, a newcomer goes first


class Batcher:
    """Fills each batch from the tenants by their weights, and from a tenant's requests in turn.

    It never waits for a batch to fill: units gather while the previous batch runs. The service's
    byte budget bounds the queue.
    """

    def __init__(
        self,
        start: Callable[[Sequence[Unit]], Pending],
        executor: Executor,
        patch_size: int,
        max_patches: int,
        guard: Callable[[Awaitable[None]], Awaitable[None]] = lambda batch: batch,
    ) -> None:
        """`guard` waits for a batch, and raises if it hangs."""
        self._start = start
        self._executor = executor
        self._patch_size = patch_size
        self._max_patches = max_patches
        self._guard = guard
        self._tenants: dict[str, _Tenant] = {}
        self._line: list[_Tenant] = []  # the same, by rank
        self._order = FairOrder()
        self._interruptions: Interruptions | None = None
        self._under_way: list[bool] = []  # whether each pass is for /v1/batches
        self._last_ended, self._live_at = 0.0, -math.inf
        self._arrived = asyncio.Event()
        self._stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def encode(self, request_id: str, unit: Unit) -> Embedding:
        future = asyncio.get_running_loop().create_future()
        waiting = _Waiting(unit, unit.shape.num_patches(self._patch_size), future)
        caller = current_tenant.get()
        if not caller.is_batch:
            self._live_at = time.monotonic()
        if not (tenant := self._tenants.get(caller.name)):
            tenant = self._tenants[caller.name] = _Tenant(caller, self._order.next_place(caller))
            insort(self._line, tenant, key=_Tenant.rank)
        queue = tenant.queues.setdefault(request_id, deque())
        queue.append(waiting)
        self._arrived.set()
        metrics.BACKLOG.inc(waiting.num_patches)
        try:
            result = await asyncio.shield(waiting.result)
        except asyncio.CancelledError:
            if waiting not in queue:  # its batch holds the pixels, so its budget is not free yet
                ends: list[asyncio.Future[Any]] = [waiting.result, self._stopped]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            raise
        finally:
            metrics.BACKLOG.dec(waiting.num_patches)
            if waiting in queue:  # cancelled before its turn
                queue.remove(waiting)
                if not queue:
                    del tenant.queues[request_id]
                if not tenant.queues:
                    del self._tenants[caller.name]
                    del self._line[bisect_left(self._line, tenant.rank(), key=_Tenant.rank)]
        if isinstance(result, RequestError):
            raise result
        return result

    async def run(self, depth: int = 1) -> None:
        """Keeps up to `depth` batches under way, until it is cancelled. An exception from the
        tower means that the device is broken."""
        if depth == 1:  # as on a CPU
            self._interruptions = Interruptions(self._executor)
        try:
            await gather(self._run_batches() for _ in range(max(2, depth)))
        finally:
            self._stopped.set_result(None)

    async def _run_batches(self) -> None:
        while True:
            await self._arrived.wait()
            if not (self._line and self._may_begin(is_bulk := self._line[0].share.is_batch)):
                self._arrived.clear()
                continue
            self._under_way.append(is_bulk)
            await self._guard(self._run_batch(self._next_batch(), is_bulk=is_bulk))
            self._under_way.remove(is_bulk)
            self._arrived.set()

    def _may_begin(self, is_bulk: bool) -> bool:
        """At a depth of one, a second pass begins only to interrupt one for /v1/batches."""
        if not (self._interruptions and self._under_way):
            return True
        return all(self._under_way) and not is_bulk

    def _submit(self, units: Sequence[Unit], *, is_bulk: bool) -> Future[Pending]:
        if not (interruptions := self._interruptions):
            return self._executor.submit(self._start, units)

        def interruptible() -> Pending:
            with interruptions:
                return self._start(units)

        if is_bulk:
            return self._executor.submit(interruptible)
        return interruptions.submit(lambda: self._start(units))

    def _next_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        room, is_bulk = self._max_patches, False
        while self._line:
            tenant = self._line[0]
            request_id, queue = next(iter(tenant.queues.items()))
            if not batch:
                is_bulk = tenant.share.is_batch
                if is_bulk and time.monotonic() - self._live_at < LIVE_MEMORY_S:
                    room = 0  # a live unit that comes now will wait for only one
            # Live units do not wait for those of /v1/batches, which would share their pass.
            elif queue[0].num_patches > room or tenant.share.is_batch != is_bulk:
                break
            batch.append(queue.popleft())
            room -= batch[-1].num_patches
            self._order.note_begun(self._order.place(tenant.share, batch[-1].num_patches))
            tenant.place = self._order.next_place(tenant.share)
            del tenant.queues[request_id]
            if queue:  # the request goes to the back of its tenant's round
                tenant.queues[request_id] = queue
            del self._line[0]
            if tenant.queues:
                insort(self._line, tenant, key=_Tenant.rank)
            else:
                del self._tenants[tenant.share.name]
        return batch

    async def _run_batch(self, batch: list[_Waiting], *, is_bulk: bool) -> None:
        num_patches = sum(waiting.num_patches for waiting in batch)
        for waiting in batch:
            metrics.QUEUE_SECONDS.observe(time.perf_counter() - waiting.since)
        began = time.perf_counter()
        with metrics.BATCH_SECONDS.time():
            units = [waiting.unit for waiting in batch]
            pending = await asyncio.wrap_future(self._submit(units, is_bulk=is_bulk))
            results = await asyncio.to_thread(pending)
        began = max(began, self._last_ended)  # batches overlap, and no time may count twice
        self._last_ended = time.perf_counter()
        metrics.BUSY_SECONDS.inc(self._last_ended - began)
        metrics.BATCH_FILL.observe(num_patches / self._max_patches)
        metrics.ENCODED_UNITS.inc(len(batch))
        metrics.ENCODED_PATCHES.inc(num_patches)
        for waiting, result in zip(batch, results, strict=True):
            if isinstance(result, Embedding):
                share = waiting.num_patches / num_patches
                result = replace(result, work_s=share * (self._last_ended - began))
            waiting.result.set_result(result)
