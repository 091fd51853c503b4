import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.decoder.plugin.shares import Shares
from chiasm.runtime.tenancy import TenantShare

A, B, C, HEAVY = TenantShare("a"), TenantShare("b"), TenantShare("c"), TenantShare("heavy", 3)
BATCH = HEAVY.for_batches()


@pytest.mark.parametrize(
    ("running", "waiting", "giver"),
    [
        ([A] * 4, B, A),
        ([A] * 3 + [B], B, A),
        ([A] * 2 + [B] * 2, B, None),
        ([A] * 4, A, None),
        ([A, B], C, None),
        ([HEAVY] * 6 + [A] * 2, A, None),
        ([HEAVY] * 5 + [A] * 3, HEAVY, A),
        ([A] * 7 + [BATCH], A, BATCH),
        ([A] * 8, BATCH, None),
    ],
)
def test_who_gives_way(running, waiting, giver):
    shares = Shares(running)
    assert (shares.largest if shares.is_owed(waiting) else None) == giver


@given(st.lists(st.sampled_from([A, B, C, HEAVY, BATCH]), max_size=12))
def test_tenants_that_all_want_more_do_not_swap_places_for_ever(running):
    for _ in range(2 * len(running) + 1):  # a place may pass from a batch, and then on
        shares = Shares(running)
        if not (owed := [t for t in (A, B, C, HEAVY, BATCH) if shares.is_owed(t)]):
            return
        running[running.index(shares.largest)] = owed[0]
    pytest.fail(f"still swapping at {running}")
