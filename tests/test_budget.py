import asyncio

import pytest

from chiasm.budget import Budget
from chiasm.errors import Overloaded, TooLarge


async def test_a_full_budget_refuses_by_its_flag_until_a_hold_ends():
    budget = Budget(10, "max-things")
    with budget.take(6) as hold:
        with pytest.raises(Overloaded, match="--max-things"):
            budget.take(5)
        with pytest.raises(TooLarge, match="needs 11 of the 10"):
            hold.grow(5)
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
