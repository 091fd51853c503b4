"""Small asyncio helpers that every service needs."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, Generic, ParamSpec, Self, TypeVar
from weakref import WeakKeyDictionary

from chiasm.budget import Budget

T = TypeVar("T")
P = ParamSpec("P")

# Hashing or copying fewer bytes than this takes less time than switching to a thread.
INLINE_WORK_BYTES = 256 * 1024
# Fewer threads than asyncio's executor has, so that work queues fairly by tenant in a Budget, and
# not first come, first served in the executor.
NUM_THREADS = max(4, min(24, os.cpu_count() or 1))

_threads: WeakKeyDictionary[asyncio.AbstractEventLoop, Budget] = WeakKeyDictionary()


async def off_loop(num_bytes: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs work on `num_bytes` of data, in a thread if that is enough to stall other requests."""
    return await in_thread_if(num_bytes >= INLINE_WORK_BYTES, work, *args, **kwargs)


async def in_thread_if(is_slow: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs slow work in a thread, which tenants share fairly, and other work on the event loop."""
    if not is_slow:
        return work(*args, **kwargs)
    threads = _threads.setdefault(asyncio.get_running_loop(), Budget(NUM_THREADS))
    with await threads.wait_for(1):
        return await asyncio.to_thread(work, *args, **kwargs)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first failure itself, so that typed errors keep their type."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def gather(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the jobs concurrently and returns their results in order. A failure cancels the rest."""
    jobs = list(jobs)
    if len(jobs) == 1:
        return [await jobs[0]]
    async with task_group() as group:
        tasks = [group.create_task(job) for job in jobs]
    return [task.result() for task in tasks]


@asynccontextmanager
async def in_background(job: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `job` beside the block. If the job fails, so does the block."""
    async with task_group() as group:
        task = group.create_task(job)
        try:
            yield
        finally:
            task.cancel()


class Tasks:
    """Background tasks that are cancelled when an `async with` block ends.

    A failure goes to `on_failure`. A TaskGroup would cancel the block, which is unsafe inside an
    async generator.
    """

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self._on_failure = on_failure
        self._running: set[asyncio.Task[None]] = set()

    def start(self, job: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(job)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_failure(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)


class Backlog(Generic[T]):
    """Distinct items that are added one by one, and taken in batches."""

    def __init__(self) -> None:
        self._items: dict[T, None] = {}
        self._filled = asyncio.Event()

    def add(self, item: T) -> None:
        self._items[item] = None
        self._filled.set()

    async def take(self, linger_s: float = 0) -> list[T]:
        """Waits for an item, and then `linger_s` for others to join it."""
        await self._filled.wait()
        await asyncio.sleep(linger_s)
        items, self._items = self._items, {}
        self._filled.clear()
        return list(items)


async def first_of(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one of them ends or fails, and cancels the others."""
    async with task_group() as group:
        tasks = [group.create_task(job) for job in jobs]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM or SIGINT sets."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
