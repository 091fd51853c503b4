"""Runs the prompts of one request concurrently.

Together they may need more than a budget has, and the request would then always be refused. So a
prompt that is refused waits for another to end, and tries again.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from chiasm.gateway.pipeline.generation import NoRoomForReply
from chiasm.runtime.concurrency import gather
from chiasm.runtime.errors import Overloaded

T = TypeVar("T")


class PromptGroup(Generic[T]):
    def __init__(self, run: Callable[[int], Awaitable[T]]) -> None:
        self._run = run
        self._num_running = 0
        self._one_ended = asyncio.Event()

    async def run_all(self, count: int, at_once: int | None = None) -> list[T]:
        numbers, results = iter(range(count)), {}

        async def work() -> None:
            for number in numbers:
                results[number] = await self._run_one(number)

        await gather(work() for _ in range(min(count, at_once or count)))
        return [results[number] for number in range(count)]

    async def _run_one(self, number: int) -> T:
        while True:
            ended = self._one_ended
            self._num_running += 1
            try:
                result = await self._run(number)
            except NoRoomForReply:
                raise
            except Overloaded:
                if self._num_running == 1 and not ended.is_set():
                    raise
            else:
                self._one_ended.set()
                self._one_ended = asyncio.Event()
                return result
            finally:
                self._num_running -= 1
            await ended.wait()
