"""Cancellation is never lost, and frees nothing early."""

import asyncio
import random
import threading
from contextlib import suppress

import pytest

from chiasm.runtime.budget import Budget
from chiasm.runtime.concurrency import (
    NUM_THREADS,
    Tasks,
    first_of,
    gather,
    in_background,
    in_thread_if,
)
from chiasm.runtime.errors import Unavailable
from chiasm.runtime.tenancy import TenantShare, current_tenant


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def tangle(chance, budget, depth):
    """A random nest of our helpers, whose leaves hold some budget and may fail."""

    def part():
        return tangle(chance, budget, depth - 1)

    match chance.randrange(5) if depth else None:
        case 0:
            await gather([part(), part()])
        case 1:
            await first_of(part(), part())
        case 2:
            async with in_background(part()):
                await part()
        case 3:
            async with Tasks(lambda error: None) as tasks:
                tasks.start(part())
                await part()
        case _:
            with await budget.wait_for(chance.randint(1, 3)):
                try:
                    await turns(chance.randrange(6))
                    if chance.random() < 0.4:
                        raise Unavailable("A peer was lost.")
                finally:
                    await turns(chance.randrange(3))  # a clean-up that takes time


@pytest.mark.filterwarnings("ignore:coroutine 'tangle' was never awaited")
async def test_a_request_that_retries_for_ever_ends_at_its_first_cancellation():
    before = asyncio.all_tasks()
    for seed in range(600):
        chance, budget = random.Random(seed), Budget(4)

        async def request(chance=chance, budget=budget):
            while True:
                with suppress(Unavailable):
                    await tangle(chance, budget, 3)
                await turns(1)

        running = asyncio.create_task(request())
        await turns(chance.randrange(60))
        assert not running.done(), seed  # so no failure was taken for a cancellation
        running.cancel()
        await turns(100)
        assert running.cancelled(), seed
        assert (budget.used, asyncio.all_tasks()) == (0, before), seed


async def test_a_failure_keeps_its_type_and_leaves_no_cancellation_behind():
    async def fail():
        raise Unavailable("A peer was lost.")

    with pytest.raises(Unavailable):
        await gather([fail(), asyncio.sleep(60)])
    with pytest.raises(Unavailable):
        async with in_background(fail()):
            await asyncio.sleep(60)
    assert not asyncio.current_task().cancelling()


async def test_a_background_job_that_swallows_its_cancellation_still_ends(monkeypatch):
    monkeypatch.setattr("chiasm.runtime.concurrency.CLEAN_UP_S", 0.01)
    rounds = []

    async def job():
        for number in range(2):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(5)
                rounds.append(number)

    async with in_background(job()):
        await turns(1)
    assert rounds == []


async def test_a_cancelled_caller_keeps_its_thread_and_its_budget_until_the_work_ends():
    release, begun, budget = threading.Event(), [], Budget(100)

    async def request():
        current_tenant.set(TenantShare("impatient"))
        with budget.take(1):
            await in_thread_if(True, lambda: (begun.append(1), release.wait(20)))

    requests = []
    for _ in range(3 * NUM_THREADS):
        requests.append(asyncio.create_task(request()))
        await turns(2)
        requests[-1].cancel()
    assert await in_thread_if(True, lambda: "passes") == "passes"
    assert budget.used == NUM_THREADS
    release.set()
    await asyncio.wait(requests)
    assert (len(begun), budget.used) == (NUM_THREADS, 0)
    assert all(request.cancelled() for request in requests)
