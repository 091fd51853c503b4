"""When conversations begin: at a fixed concurrency (closed loop) or a rate (open loop)."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeAlias

# Builds the first request body of the conversation with this number.
Build: TypeAlias = Callable[[int], bytes]
# Runs a conversation, given its number, its first body and its planned start.
Converse: TypeAlias = Callable[[int, bytes, float], Coroutine[Any, Any, None]]

BODIES_AHEAD = 32  # built before they are due, so that drawing images delays no request
MAX_OPEN = 4096  # conversations at once


async def at_concurrency(
    numbers: Iterable[int], clients: int, build: Build, converse: Converse
) -> None:
    """Each client begins its next conversation when its last one has ended."""
    remaining = iter(numbers)

    async def client() -> None:
        for number in remaining:
            body = await asyncio.to_thread(build, number)
            await converse(number, body, time.perf_counter())

    await asyncio.gather(*(client() for _ in range(clients)))


async def at_rate(
    numbers: Iterable[int], rate: float, seed: int, build: Build, converse: Converse
) -> None:
    """Poisson arrivals that wait for no reply. A request that leaves late is still timed from its
    planned start, so neither a slow server nor a slow client hides the wait."""
    rng, slots = random.Random(seed), asyncio.Semaphore(MAX_OPEN)
    bodies = asyncio.Queue[tuple[int, bytes] | None](BODIES_AHEAD)

    async def build_all() -> None:
        for number in numbers:
            await bodies.put((number, await asyncio.to_thread(build, number)))
        await bodies.put(None)

    async with asyncio.TaskGroup() as group:
        building = group.create_task(build_all())
        while not (bodies.full() or building.done()):  # noqa: ASYNC110 - fill the queue first
            await asyncio.sleep(0.01)
        planned = None
        while ready := await bodies.get():
            planned = time.perf_counter() if planned is None else planned + rng.expovariate(rate)
            await asyncio.sleep(planned - time.perf_counter())
            await slots.acquire()
            conversation = group.create_task(converse(*ready, planned))
            conversation.add_done_callback(lambda _: slots.release())
