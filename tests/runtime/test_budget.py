import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.encoder.batcher import Batcher
from chiasm.encoder.model import Unit
from chiasm.runtime.budget import Budget
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import Overloaded, TooLarge
from chiasm.runtime.tenancy import FairOrder, TenantShare, current_tenant
from chiasm.wire.types import UnitShape


async def test_a_full_budget_refuses_by_its_flag_until_a_hold_ends():
    budget = Budget(10, "max-things")
    with budget.take(6) as lease:
        with pytest.raises(Overloaded, match="--max-things"):
            budget.take(5)
        with pytest.raises(TooLarge, match="needs 11 of the 10"):
            lease.grow(5)
        assert budget.used == 6
    assert budget.take(10).amount == 10


async def test_a_small_wait_passes_a_large_one():
    budget = Budget(10)
    first = budget.take(6)
    large = asyncio.create_task(budget.wait_for(8))
    await asyncio.sleep(0)
    with await budget.wait_for(3):
        assert not large.done()
    first.release()
    assert (await large).amount == budget.used == 8


@contextmanager
def acting_as(name, weight=1):
    token = current_tenant.set(TenantShare(name, weight))
    yield
    current_tenant.reset(token)


def fill(budget, name, weight=1):
    leases = []
    with acting_as(name, weight), suppress(Overloaded):
        while True:
            leases.append(budget.take(1))
    return leases


async def test_a_large_wait_is_not_passed_for_ever(monkeypatch):
    monkeypatch.setattr("chiasm.runtime.budget.MAX_OVERTAKE_S", 0)
    budget = Budget(10)
    first = budget.take(6)
    large, small = (asyncio.create_task(budget.wait_for(amount)) for amount in (8, 3))
    await asyncio.sleep(0.01)
    assert not small.done()
    first.release()
    (await large).release()
    assert (await small).amount == budget.used == 3


def test_a_tenant_alone_gets_all_and_others_still_get_in():
    budget = Budget(100)
    assert len(fill(budget, "flood")) == 100
    assert all(fill(budget, name) for name in ("second", "third", "fourth"))
    assert budget.used <= 125


def test_under_contention_shares_follow_the_weights():
    budget, weights = Budget(100), {"flood": 1, "heavy": 3}
    leases = {name: fill(budget, name, weight) for name, weight in weights.items()}
    for _ in range(300):  # the flood always asks first for what is freed
        for name in weights:
            leases[name].pop(0).release()
        for name, weight in weights.items():
            leases[name] += fill(budget, name, weight)
    assert [len(held) for held in leases.values()] == [25, 75]


async def test_the_next_turn_goes_to_the_tenant_that_has_least():
    budget, order = Budget(1), []

    async def work(name):
        with acting_as(name), await budget.wait_for(1):
            order.append(name)
            await asyncio.sleep(0)

    await asyncio.gather(*map(work, [*"a" * 9, *"b" * 9, "c"]))
    assert order.index("c") <= 3
    assert budget.used == 0


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 8), st.integers(0, 3)), max_size=30)
)
def test_every_wait_ends_within_the_bound_and_all_is_given_back(jobs):
    async def work(name, amount, steps):
        with acting_as(name), await budget.wait_for(amount):
            assert budget.used <= 10
            for _ in range(steps):
                await asyncio.sleep(0)

    async def run():
        tasks = [asyncio.create_task(work(*job)) for job in jobs]
        for task in tasks[::4]:
            await asyncio.sleep(0)
            task.cancel()
        async with asyncio.timeout(10):
            return await asyncio.gather(*tasks, return_exceptions=True)

    budget = Budget(8)
    assert not any(isinstance(result, Exception) for result in asyncio.run(run()))
    assert budget.used == 0


def test_work_that_is_under_way_overdraws_the_budget_up_to_a_bound():
    budget = Budget(10, "max-things")
    first, second = budget.take(1), budget.take(1)
    budget.take(8)
    first.overdraw(8)
    with pytest.raises(Overloaded):
        budget.take(1)
    with pytest.raises(Overloaded):
        second.overdraw(3)
    assert budget.used == 18


def test_a_request_costs_about_the_same_among_ten_tenants_and_among_thousands():
    """It counts the lines that run, which no other load on the machine changes."""

    async def lines_each(num_tenants):
        budget, order, num_lines = Budget(4), FairOrder(), 0
        batcher = Batcher(lambda units: lambda: units, thread, 1, max_patches=1)

        def trace(frame, event, _):
            nonlocal num_lines
            num_lines += 1
            return trace if "chiasm" in frame.f_code.co_filename else None

        async def work(number):
            current_tenant.set(TenantShare(str(number)))
            place = order.place(current_tenant.get(), 1)
            with await budget.wait_for(1):
                await asyncio.sleep(0)
                order.note_begun(place)
            await batcher.encode("request", Unit(UnitShape(1, 1, 1, 1), memoryview(b"")))

        async with in_background(batcher.run()):
            sys.settrace(trace)
            try:
                await asyncio.gather(*map(work, range(num_tenants)))
            finally:
                sys.settrace(None)
        return num_lines / num_tenants

    with ThreadPoolExecutor(1) as thread:
        few, many = (asyncio.run(lines_each(count)) for count in (10, 2000))
    assert many < 2 * few
