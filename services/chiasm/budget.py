"""A bound on something that requests hold: bytes, tokens or slots.

A tenant that is alone may use the whole capacity. Once that is full, a tenant below its fair share
may use some headroom beyond it, so a small request gets in without preempting anyone. If the
headroom is not enough, freed capacity is reserved for that tenant until it has its share.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field
from itertools import count
from types import TracebackType
from typing import Self

from prometheus_client import Counter, Gauge

from chiasm.errors import Overloaded, TooLarge
from chiasm.tenancy import Owner, owner

USED = Gauge("chiasm_budget_used", "How much of each bound is held now.", ["budget"])
CAPACITY = Gauge("chiasm_budget_capacity", "The size of each bound.", ["budget"])
REFUSALS = Counter("chiasm_budget_refusals", "Work refused because a bound was met.", ["budget"])

# How far tenants below their fair share may exceed the capacity, as a fraction of it.
HEADROOM = 1 / 4
# How long capacity stays reserved for a refused tenant, whose client retries after one second.
CLAIM_S = 3
PASSING_S = 1  # how long small amounts may overtake a larger one that is waiting


@dataclass(eq=False)
class _Waiter:
    hold: "Hold"
    amount: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Account:
    """One tenant's usage. It exists while the tenant holds, waits, or has a reservation."""

    weight: float
    held: int = 0
    waiters: dict[_Waiter, None] = field(default_factory=dict)  # the oldest first
    reserved_until: float = 0
    last_turn: int = -1


class Budget:
    """Shares a capacity among tenants by weight. Not thread-safe: use it from one event loop."""

    def __init__(self, capacity: int, flag: str | None = None) -> None:
        """`flag` is the option that sets the capacity. It names the metrics and the refusals."""
        self.capacity = capacity
        self.used = 0
        self._flag = flag
        self._accounts: dict[str, _Account] = {}
        self._turns = count()
        if flag:
            CAPACITY.labels(flag).set(capacity)
            USED.labels(flag).set_function(lambda: self.used)
            REFUSALS.labels(flag)

    def check(self, amount: int) -> None:
        """Raises TooLarge for an amount over the whole capacity, since no retry could succeed."""
        if amount > self.capacity:
            raise TooLarge(
                f"This request needs {amount:,} of the {self.capacity:,} "
                f"that --{self._flag} allows for all requests together."
            )

    def take(self, amount: int = 0) -> "Hold":
        """Holds `amount` now, or raises Overloaded."""
        hold = Hold(self)
        hold.grow(amount)
        return hold

    async def wait_for(self, amount: int) -> "Hold":
        """Holds `amount` once it fits. The tenant that holds least for its weight goes first."""
        self.check(amount)
        hold = Hold(self)
        account = self._account(hold.owner)
        waiter = _Waiter(hold, amount)
        if not amount or self._fits(account, amount, waiter):
            self._grant(account, hold, amount)
            return hold
        account.waiters[waiter] = None
        try:
            await waiter.granted.wait()
        except asyncio.CancelledError:
            account.waiters.pop(waiter, None)
            hold.release()
            raise
        return hold

    def _account(self, tenant: Owner) -> _Account:
        account = self._accounts.setdefault(tenant.name, _Account(tenant.weight))
        account.weight = tenant.weight
        return account

    def _add(self, hold: "Hold", amount: int) -> None:
        self.check(hold.amount + amount)
        if not amount:
            return
        account = self._account(hold.owner)
        if not self._fits(account, amount):
            account.reserved_until = time.monotonic() + CLAIM_S
            if self._flag:
                REFUSALS.labels(self._flag).inc()
            raise Overloaded(f"The server is at its --{self._flag} limit. Try again shortly.")
        self._grant(account, hold, amount)

    def _grant(self, account: _Account, hold: "Hold", amount: int) -> None:
        self.used += amount
        account.held += amount
        account.last_turn = next(self._turns)
        hold.amount += amount

    def _fits(self, account: _Account, amount: int, waiter: _Waiter | None = None) -> bool:
        """Whether the account may have `amount` more.

        Within its fair share it may use the headroom. Otherwise it must leave room for a waiter
        that is overdue and, unless it is a waiter itself, for tenants that were just refused.
        """
        now, held, used = time.monotonic(), account.held + amount, self.used + amount
        others = [other for other in self._accounts.values() if other is not account]
        others = [o for o in others if o.held or o.waiters or o.reserved_until > now]
        share_per_weight = self.capacity / (account.weight + sum(o.weight for o in others))
        oldest = self._oldest_waiter()
        overdue = oldest and oldest is not waiter and now - oldest.since > PASSING_S
        reserved = oldest.amount if oldest and overdue else 0.0
        if others and held <= math.ceil(share_per_weight * account.weight):
            # A tenant must leave as much headroom as it holds, so that the next one finds some.
            if held <= self.capacity + math.ceil(self.capacity * HEADROOM) - used + 1:
                return True
        elif not waiter:
            refused = (other for other in others if other.reserved_until > now)
            reserved += sum(max(0, share_per_weight * o.weight - o.held) for o in refused)
        return used + reserved <= self.capacity

    def _oldest_waiter(self) -> _Waiter | None:
        firsts = (next(iter(a.waiters)) for a in self._accounts.values() if a.waiters)
        return min(firsts, key=lambda waiter: waiter.since, default=None)

    def _remove(self, hold: "Hold", amount: int) -> None:
        self.used -= amount
        hold.amount -= amount
        if amount:
            self._accounts[hold.owner.name].held -= amount
        while self._wake_one():
            pass
        now = time.monotonic()
        for name, account in list(self._accounts.items()):
            if not (account.held or account.waiters or account.reserved_until > now):
                del self._accounts[name]

    def _wake_one(self) -> bool:
        """Grants the first waiter that fits, in fair order. Returns whether there was one."""
        waiting = [account for account in self._accounts.values() if account.waiters]
        for account in sorted(waiting, key=lambda a: (a.held / a.weight, a.last_turn)):
            smallest = math.inf  # the smallest amount that did not fit
            for waiter in account.waiters:
                if waiter.amount < smallest and self._fits(account, waiter.amount, waiter):
                    del account.waiters[waiter]
                    self._grant(account, waiter.hold, waiter.amount)
                    waiter.granted.set()
                    return True
                if (smallest := min(smallest, waiter.amount)) == 1:
                    break
        return False


class Hold:
    """A lease on part of a budget, released at the end of a `with` block."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.owner = owner.get()
        self.amount = 0

    def grow(self, amount: int) -> None:
        self._budget._add(self, amount)

    def grow_if_spare(self, amount: int) -> bool:
        """For optional uses: grows only if half of the budget stays free, and says if it did."""
        budget = self._budget
        spare = budget.used + amount <= budget.capacity // 2
        if spare:
            budget._grant(budget._account(self.owner), self, amount)
        return spare

    def shrink(self, amount: int) -> None:
        self._budget._remove(self, amount)

    def release(self) -> None:
        self.shrink(self.amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.release()
