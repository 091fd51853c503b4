"""Small asyncio helpers that every service needs."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, ParamSpec, Self, TypeVar
from weakref import WeakKeyDictionary

from chiasm.runtime.budget import Budget

T = TypeVar("T")
P = ParamSpec("P")

# Hashing or copying fewer bytes than this takes less time than switching to a thread.
INLINE_WORK_BYTES = 256 * 1024
NUM_THREADS = max(4, min(24, os.cpu_count() or 1))
# How long a cancelled background job may clean up before it is cancelled again.
CLEAN_UP_S = 15

# Larger than a budget and its headroom, so that work queues fairly in the budget, and never here.
_executor = ThreadPoolExecutor(2 * NUM_THREADS, "large-work")
_threads: WeakKeyDictionary[asyncio.AbstractEventLoop, Budget] = WeakKeyDictionary()


async def in_thread_if_large(
    num_bytes: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Runs work on `num_bytes` of data, in a thread if that is enough to stall other requests."""
    return await in_thread_if(num_bytes >= INLINE_WORK_BYTES, work, *args, **kwargs)


async def in_thread_if(is_slow: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs slow work in a thread, which tenants share fairly, and other work on the event loop."""
    if not is_slow:
        return work(*args, **kwargs)
    loop = asyncio.get_running_loop()
    if loop not in _threads:
        _threads[loop] = Budget(NUM_THREADS)
    with await _threads[loop].wait_for(1):
        running = loop.run_in_executor(
            _executor, partial(copy_context().run, work, *args, **kwargs)
        )
        # A thread cannot be stopped, so its caller keeps its slot, and whatever else it holds.
        if await _wait_despite_cancel([running]):
            running.exception()  # or asyncio would log it
            raise asyncio.CancelledError
        return running.result()


async def _wait_despite_cancel(
    running: Collection["asyncio.Future[Any]"], on_cancel: Callable[[], None] = lambda: None
) -> bool:
    """Waits for all, even if the caller is cancelled. Returns whether it was."""
    was_cancelled = False
    while pending := [future for future in running if not future.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError:
            was_cancelled = True
            on_cancel()
    return was_cancelled


class TaskGroup:
    """Tasks that all have ended when an `async with` block has. The first failure cancels the block
    and the other tasks, and is raised as it is, so that typed errors keep their type.

    Unlike asyncio's, it never raises a failure in place of a cancellation. A retry around the block
    would swallow that, and the request would go on for ever.
    """

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None
        self._in_block = self._has_cancelled_block = self._is_closing = False

    def start(self, job: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """In a group that is closing, the job is cancelled before it begins."""
        task = asyncio.create_task(job)
        self._running.add(task)
        task.add_done_callback(self._finished)
        if self._is_closing:
            task.cancel()
        return task

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        if task in self._running:
            self._running.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._close()
        if self._in_block and not self._has_cancelled_block:
            self._has_cancelled_block = self._block.cancel()

    def _close(self) -> None:
        if not self._is_closing:  # a second cancellation would cut their clean-up short
            self._is_closing = True
            for task in self._running:
                task.cancel()

    async def __aenter__(self) -> Self:
        block = asyncio.current_task()
        assert block is not None
        self._block, self._cancels_before, self._in_block = block, block.cancelling(), True
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._in_block = False
        if self._has_cancelled_block:
            self._block.uncancel()
        if error:
            self._close()
        was_cancelled = await _wait_despite_cancel(self._running, self._close)
        for task in list(self._running):  # ended, but asyncio has yet to tell us
            self._finished(task)
        failure, self._failure = self._failure, None
        if was_cancelled or (
            (error or failure) and self._block.cancelling() > self._cancels_before
        ):
            raise asyncio.CancelledError
        if failure and (error is None or isinstance(error, asyncio.CancelledError)):
            try:
                raise failure from failure.__cause__
            finally:
                del failure  # a cycle with its traceback would keep the request's buffers alive


class Tasks(TaskGroup):
    """Background tasks, which are cancelled when the block ends. A failure goes to `on_failure`,
    since cancelling the block is unsafe inside an async generator."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        super().__init__()
        self._on_failure = on_failure

    def _fail(self, error: BaseException) -> None:
        self._on_failure(error)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close()
        await super().__aexit__(kind, error, trace)


async def gather(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the jobs concurrently and returns their results in order. A failure cancels the rest."""
    jobs = list(jobs)
    if len(jobs) == 1:
        return [await jobs[0]]
    async with TaskGroup() as group:
        tasks = [group.start(job) for job in jobs]
    return [task.result() for task in tasks]


@asynccontextmanager
async def in_background(job: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `job` beside the block. If the job fails, so does the block."""
    async with TaskGroup() as group:
        task = group.start(job)
        try:
            yield
        finally:
            _cancel_until_done(task)


def _cancel_until_done(task: "asyncio.Task[None]") -> None:
    """A library may swallow a cancellation. An endless job would then keep its service from ever
    exiting."""
    if task.cancel():
        again = task.get_loop().call_later(CLEAN_UP_S, _cancel_until_done, task)
        task.add_done_callback(lambda _: again.cancel())


class InFlight:
    """Counts the blocks of work that are under way."""

    def __init__(self) -> None:
        self.count = 0
        self.idle = asyncio.Event()
        self.idle.set()

    def __enter__(self) -> None:
        self.count += 1
        self.idle.clear()

    def __exit__(self, *failure: object) -> None:
        self.count -= 1
        if not self.count:
            self.idle.set()


class BatchQueue(Generic[T]):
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
    async with TaskGroup() as group:
        tasks = [group.start(job) for job in jobs]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM or SIGINT sets."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
