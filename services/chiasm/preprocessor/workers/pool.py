"""Runs jobs on the decode workers, in fair order and within limits on time and memory."""

import asyncio
import time
from typing import Any

from chiasm.preprocessor import metrics
from chiasm.preprocessor.workers.jobs import DecodeJob, ProbeJob
from chiasm.runtime.budget import Budget
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import InvalidRequest, RequestError, Unavailable
from chiasm.runtime.settings import MIB
from chiasm.runtime.workers import Take, Worker, WorkerCrashed, WorkerPool

PROGRAM = "chiasm.preprocessor.workers.worker"
# A job whose caller has left gets this long, since most end sooner than a new worker starts.
ABANDON_AFTER_S = 1
# A worker's memory limit: this much, its file, and so much for each pixel that a job may have.
BASE_BYTES = 250 * MIB
PIXEL_BYTES = {"image": 12, "document": 12, "video": 100, "audio": 0}  # a codec keeps many frames
SAMPLE_BYTES = 12
MEMORY_POLL_S, MEMORY_MARGIN = 0.02, 32 * MIB  # the margin is for what it takes between polls


class _OverMemory(Exception):
    pass


class DecodeWorkers:
    def __init__(self, size: int, timeout_s: float) -> None:
        self.size = size
        self._timeout_s = timeout_s
        self._pool = WorkerPool("decode worker", PROGRAM, size, metrics.WORKER_DEATHS.inc)
        self._turns = Budget(size)  # its headroom is a worker that starts when it is needed

    async def run(self, job: ProbeJob | DecodeJob, file: bytes, take: Take) -> float:
        """Calls `take` with each value and payload that the job yields. Returns the seconds
        that a worker spent on it."""
        turn = await self._turns.wait_for(1)
        wanted, began = True, time.perf_counter()

        def take_if_wanted(value: Any, payload: memoryview) -> None:
            if wanted:
                take(value, payload)

        async def run_job() -> RequestError | None:
            try:
                with self._pool.worker() as worker:
                    await self._run_within_limits(worker, job, file, take_if_wanted)
            except RequestError as error:  # returned, since nobody may be left to catch it
                return error.detached()
            return None

        running = asyncio.create_task(run_job())
        running.add_done_callback(lambda _: turn.release())
        try:
            failure = await asyncio.shield(running)
        except asyncio.CancelledError:
            wanted = False
            asyncio.get_running_loop().call_later(ABANDON_AFTER_S, running.cancel)
            raise
        if failure:
            raise failure.detached()
        return time.perf_counter() - began

    async def _run_within_limits(
        self, worker: Worker, job: ProbeJob | DecodeJob, file: bytes, take: Take
    ) -> None:
        kind, cpu_before = job.options.kind, _cpu_seconds(worker)
        limit = BASE_BYTES + len(file) + PIXEL_BYTES[kind] * job.options.max_pixels
        limit += SAMPLE_BYTES * job.options.max_samples
        try:
            async with asyncio.timeout(self._timeout_s), in_background(_watch(worker, limit)):
                return await worker.run(job, file, take)
        except TimeoutError:
            if _cpu_seconds(worker) - cpu_before < self._timeout_s / 4:
                problem = f"A decode worker got too little CPU time for the {kind}."
                raise Unavailable(problem) from None
            problem = f"took more than {self._timeout_s:g} seconds to decode"
        except _OverMemory:
            problem = f"needs more than {limit // MIB:,} MiB of memory to decode"
        except WorkerCrashed:
            problem = "crashed its decoder"
        raise InvalidRequest(f"The {kind} {problem}.", code=f"invalid_{kind}")

    def close(self) -> None:
        self._pool.close()


def _cpu_seconds(worker: Worker) -> float:
    return sum(worker.usage.cpu_times()[:2])


async def _watch(worker: Worker, max_bytes: int) -> None:
    """Polls its memory. With a limit on allocations, PDFium would silently skip pictures."""
    while True:
        await asyncio.sleep(MEMORY_POLL_S)
        if worker.usage.memory_info().rss > max_bytes - MEMORY_MARGIN:
            raise _OverMemory
