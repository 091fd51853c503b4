"""A gateway's share of the work on all batches."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from chiasm.gateway.batches import steps
from chiasm.gateway.batches.answers import Answers
from chiasm.gateway.batches.lines import Line, as_text
from chiasm.gateway.batches.validation import CHUNK_LINES, read_chunk
from chiasm.gateway.dispatch import Dispatcher
from chiasm.gateway.tenants import Tenant, Tenants
from chiasm.runtime.concurrency import (
    TaskGroup,
    first_of,
    gather,
    in_background,
    in_thread_if_large,
)
from chiasm.runtime.errors import NotFound, StorageUnavailable, Unavailable
from chiasm.storage.batches import Batch, Chunk, LeaseLost
from chiasm.storage.storage import Storage

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 1  # also between a lease's renewals
SPARE_CHUNKS = 3  # beyond those that fill the places, since a chunk waits for its slowest line


class BatchWorker:
    def __init__(self, storage: Storage, dispatcher: Dispatcher, tenants: Tenants) -> None:
        self._storage, self._batches, self._tenants = storage, storage.batches, tenants
        self._router, self._options = dispatcher.router, dispatcher.admission.options
        self._answers = Answers(dispatcher)
        self._places = asyncio.Semaphore(self._options.batch_concurrency)
        self._max_chunks = self._options.batch_concurrency // CHUNK_LINES + SPARE_CHUNKS
        self._chunks = Counter[str]()  # that this gateway holds, by tenant
        self._whole: set[str] = set()  # the batches that it is validating or finalising
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        await self._storage.is_open.wait()
        async with TaskGroup() as group:
            while True:
                self._woken.clear()
                with suppress(StorageUnavailable):
                    await self._take_work(group)
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_INTERVAL_S):
                        await self._woken.wait()

    async def _take_work(self, group: TaskGroup) -> None:
        runnable: dict[Batch, Tenant] = {}
        for batch, used_bytes in await self._batches.active():
            tenant = self._tenants.named(batch.tenant)
            is_answered = batch.num_lines == batch.num_completed + batch.num_failed
            if batch.stop_reason or is_answered:  # a new one has no lines yet
                if not self._whole and (leased := await self._batches.lease_batch(batch)):
                    self._whole.add(batch.id)
                    group.start(self._step(leased))
            elif tenant and self._can_run(batch, tenant, used_bytes):
                runnable[batch] = tenant
        while runnable and self._chunks.total() < self._max_chunks:
            # Tenants take turns by their weights, and a tenant's batches by chance.
            batch = min(
                runnable,
                key=lambda b: (self._chunks[b.tenant] / runnable[b].share.weight, random.random()),
            )
            if chunk := await self._batches.lease_chunk(batch):
                self._chunks[batch.tenant] += 1
                group.start(self._run_chunk(batch, chunk, runnable[batch]))
            else:
                del runnable[batch]

    def _can_run(self, batch: Batch, tenant: Tenant, used_bytes: int) -> bool:
        """Not while its model is down, or its tenant has no room for results."""
        with suppress(NotFound, Unavailable):
            is_up = any(v.has_decoder for v in self._router.find(batch.model, tenant)[1])
            return is_up and used_bytes < tenant.quota(self._options)
        return False

    async def _step(self, batch: Batch) -> None:
        try:
            async with self._holding(batch):
                if batch.status == "validating" and not batch.stop_reason:
                    await steps.validate(self._storage, batch)
                else:
                    await steps.finalize(self._storage, batch)
        finally:
            self._whole.remove(batch.id)

    async def _run_chunk(self, batch: Batch, chunk: Chunk, tenant: Tenant) -> None:
        try:
            async with self._holding(chunk):
                content = await self._storage.objects.read_bytes(chunk.content)
                lines = await in_thread_if_large(
                    len(content), list, read_chunk(content, batch.endpoint)
                )
                await self._record(batch, chunk, await self._answer_all(batch, lines, tenant))
        finally:
            self._chunks -= Counter([batch.tenant])

    async def _answer_all(
        self, batch: Batch, lines: list[Line], tenant: Tenant
    ) -> list[tuple[bool, bytes]]:
        """If the batch is cancelled or expires meanwhile, the lines that are left fail."""
        results: dict[int, tuple[bool, bytes]] = {}

        async def answer(line: Line) -> None:
            async with self._places:
                results[line.number] = await self._answers.answer(line, tenant, batch.model)

        async def until_stopped() -> None:
            nonlocal batch
            while not batch.stop_reason:
                await asyncio.sleep(POLL_INTERVAL_S)
                with suppress(StorageUnavailable):
                    batch = await self._batches.get(batch.tenant, batch.id)

        await first_of(gather(map(answer, lines)), until_stopped())
        why = steps.UNANSWERED[batch.stop_reason or "expired"]
        return [results.get(line.number) or (False, as_text(line.failure(*why))) for line in lines]

    async def _record(self, batch: Batch, chunk: Chunk, results: list[tuple[bool, bytes]]) -> None:
        good, bad = ([text for ok, text in results if ok == wanted] for wanted in (True, False))
        stored = await self._storage.objects.write_bytes(b"".join([*good, *bad]))
        try:
            await self._batches.answer(
                batch, chunk, stored, sum(map(len, good)), (len(good), len(bad))
            )
        except LeaseLost:
            await self._storage.objects.discard([stored])
            raise

    @asynccontextmanager
    async def _holding(self, work: Batch | Chunk) -> AsyncIterator[None]:
        """Keeps the lease for the block. If that fails, the lease lapses and the work is redone."""

        async def renew() -> None:
            with suppress(LeaseLost):  # the block finds that out when it records its result
                while True:
                    await asyncio.sleep(POLL_INTERVAL_S)
                    with suppress(StorageUnavailable):
                        await self._batches.extend(work)

        try:
            async with in_background(renew()):
                yield
            self.wake()
        except (StorageUnavailable, OSError) as error:
            log.warning("leaving a batch's work to be done again: %r", error)
        except LeaseLost:  # as when a batch is cancelled during its validation
            await self._give_up(work)
        except asyncio.CancelledError:  # the gateway is stopping
            await self._give_up(work)
            raise
        except Exception:
            log.exception("the work on a batch failed")

    async def _give_up(self, work: Batch | Chunk) -> None:
        with suppress(LeaseLost, StorageUnavailable, TimeoutError):
            async with asyncio.timeout(2 * POLL_INTERVAL_S):
                await self._batches.extend(work, 0)
