"""A watchdog that tells hung work from slow work by its processes' CPU use."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import TypeVar

import psutil

from chiasm.runtime.errors import StartupError

T = TypeVar("T")
TICK_S = 1
# Processes that together use fewer cores than this count as idle.
BUSY_CORES = 0.03
# A hung GPU or collective spins the CPU, so even busy work fails after this many timeouts. A GPU
# needs time to compile a kernel; on a CPU, one step may be a whole long prompt.
GPU_BUSY_TIMEOUTS, CPU_BUSY_TIMEOUTS = 6, 120


async def unless_stalled(
    work: Awaitable[T], what: str, processes: Sequence[psutil.Process], timeout_s: float, gpu: bool
) -> T:
    """Awaits `work`. Raises StartupError if the processes are idle for `timeout_s` meanwhile.

    Time is counted in ticks, so a pause of this process does not count against the work.
    """
    task = asyncio.ensure_future(work)
    max_wait_s = timeout_s * (GPU_BUSY_TIMEOUTS if gpu else CPU_BUSY_TIMEOUTS)
    waited_s = idle_s = 0
    cpu_s = None
    try:
        while not (await asyncio.wait([task], timeout=TICK_S))[0]:
            before, cpu_s = cpu_s, _cpu_seconds(processes)
            is_busy = before is None or cpu_s - before > BUSY_CORES * TICK_S
            waited_s += TICK_S
            idle_s = 0 if is_busy else idle_s + TICK_S
            if idle_s >= timeout_s or waited_s >= max_wait_s:
                raise StartupError(f"{what} has made no progress for {waited_s} seconds")
        return task.result()
    finally:
        task.cancel()


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system
    return total
