"""A bound on something that requests hold: bytes, tokens or slots.

A tenant that is alone may use the whole capacity. Once that is full, a tenant below its fair share
may use some headroom beyond it, so a small request gets in without preempting anyone. If the
headroom is not enough, freed capacity is reserved for that tenant until it has its share.
"""

import asyncio
import math
import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from types import TracebackType
from typing import Self

from prometheus_client import Counter, Gauge

from chiasm.runtime.errors import Overloaded, TooLarge
from chiasm.runtime.tenancy import TenantShare, current_tenant

USED = Gauge("chiasm_budget_used", "How much of each bound is held now.", ["budget"])
CAPACITY = Gauge("chiasm_budget_capacity", "The size of each bound.", ["budget"])
REFUSALS = Counter("chiasm_budget_refusals", "Work refused because a bound was met.", ["budget"])

# How far tenants below their fair share may exceed the capacity, as a fraction of it.
HEADROOM = 1 / 4
OVERDRAFT = 2  # work that is under way may fill the capacity this many times
# How long capacity stays reserved for a refused tenant, whose client retries after one second.
RESERVATION_S = 3
MAX_OVERTAKE_S = 1  # how long small amounts may overtake a larger one that is waiting
MAX_TRIED = 8  # how many waiting tenants are offered what is free, the fairest first


@dataclass(eq=False)
class _Waiter:
    lease: "Lease"
    amount: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Account:
    """One tenant's usage. It exists while the tenant holds, waits, or has a reservation."""

    name: str
    number: int  # the older account goes first among equals
    weight: float = 0
    held: int = 0
    waiters: OrderedDict[_Waiter, None] = field(default_factory=OrderedDict)  # the oldest first
    last_turn: int = -1

    def rank(self) -> tuple[float, int, int]:
        return self.held / self.weight, self.last_turn, self.number


class Budget:
    """Shares a capacity among tenants by weight. Not thread-safe: use it from one event loop.

    No step walks all tenants: sums and the queue are kept up to date as each account changes.
    """

    def __init__(self, capacity: int, flag: str | None = None) -> None:
        """`flag` is the option that sets the capacity. It names the metrics and the refusals."""
        self.capacity = capacity
        self.used = 0
        self._flag = flag
        self._accounts: dict[str, _Account] = {}
        self._weight = 0.0  # of all accounts
        self._queue: list[_Account] = []  # those that wait, by rank
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()  # the oldest first
        # Tenants that were refused within their share, with when each reservation ends, and sums.
        self._reservations: OrderedDict[_Account, float] = OrderedDict()
        self._reserved_weight, self._reserved_held = 0.0, 0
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

    def take(self, amount: int = 0) -> "Lease":
        """Holds `amount` now, or raises Overloaded."""
        lease = Lease(self)
        lease.grow(amount)
        return lease

    async def wait_for(self, amount: int) -> "Lease":
        """Holds `amount` once it fits. The tenant that holds least for its weight goes first."""
        self.check(amount)
        lease = Lease(self)
        waiter = _Waiter(lease, amount)
        if not amount or self._fits(lease.tenant, amount, waiter):
            self._grant(lease, amount)
            return lease
        with self._changing(lease.tenant) as account:
            account.waiters[waiter] = self._waiters[waiter] = None
        try:
            await waiter.granted.wait()
        except asyncio.CancelledError:
            self._stop_waiting(waiter)
            lease.release()
            raise
        return lease

    @contextmanager
    def _changing(self, tenant: TenantShare) -> Iterator[_Account]:
        """Takes the tenant's account out of the sums and the queue, and then puts it back."""
        account = self._accounts.pop(tenant.name, None) or _Account(tenant.name, next(self._turns))
        self._count(account, -1)
        if account.waiters:
            del self._queue[bisect_left(self._queue, account.rank(), key=_Account.rank)]
        account.weight = tenant.weight
        yield account
        if account.waiters:
            insort(self._queue, account, key=_Account.rank)
        if account.held or account.waiters or account in self._reservations:
            self._accounts[tenant.name] = account
            self._count(account, 1)
        elif not self._accounts:
            self._weight = self._reserved_weight = 0  # rounding errors do not pile up

    def _count(self, account: _Account, sign: int) -> None:
        self._weight += sign * account.weight
        if account in self._reservations:
            self._reserved_weight += sign * account.weight
            self._reserved_held += sign * account.held

    def _share(self, account: _Account) -> int:
        """The share of an account that is being changed."""
        return math.ceil(self.capacity * account.weight / (self._weight + account.weight))

    def _add(self, lease: "Lease", amount: int) -> None:
        self.check(lease.amount + amount)
        if amount and not self._fits(lease.tenant, amount):
            with self._changing(lease.tenant) as account:
                self._reservations.pop(account, None)
                if account.held <= self._share(account):
                    self._reservations[account] = time.monotonic() + RESERVATION_S
            if self._flag:
                REFUSALS.labels(self._flag).inc()
            raise Overloaded(f"The server is at its --{self._flag} limit. Try again shortly.")
        self._grant(lease, amount)

    def _grant(self, lease: "Lease", amount: int) -> None:
        if amount:
            self.used += amount
            lease.amount += amount
            with self._changing(lease.tenant) as account:
                account.held += amount
                account.last_turn = next(self._turns)
                if account.held > self._share(account):
                    self._reservations.pop(account, None)

    def _fits(self, tenant: TenantShare, amount: int, waiter: _Waiter | None = None) -> bool:
        """Whether the tenant may have `amount` more.

        Within its fair share it may use the headroom. Otherwise it must leave room for a waiter
        that is overdue and, unless it is a waiter itself, for tenants that were just refused.
        """
        now = time.monotonic()
        self._end_reservations(now)
        own = self._accounts.get(tenant.name) or _Account(tenant.name, 0)
        held, used = own.held + amount, self.used + amount
        has_company = len(self._accounts) > (tenant.name in self._accounts)
        share_per_weight = self.capacity / (self._weight - own.weight + tenant.weight)
        oldest = next(iter(self._waiters), None)
        overdue = oldest and oldest is not waiter and now - oldest.since > MAX_OVERTAKE_S
        reserved = oldest.amount if oldest and overdue else 0.0
        if has_company and held <= math.ceil(share_per_weight * tenant.weight):
            # A tenant must leave as much headroom as it holds, so that the next one finds some.
            if held <= self.capacity + math.ceil(self.capacity * HEADROOM) - used + 1:
                return True
        elif not waiter and len(self._reservations) > (
            has_reservation := own in self._reservations
        ):
            owed = share_per_weight * (self._reserved_weight - has_reservation * own.weight)
            reserved += max(0, owed - (self._reserved_held - has_reservation * own.held))
        return used + reserved <= self.capacity

    def _end_reservations(self, now: float) -> None:
        while (
            self._reservations
            and self._reservations[first := next(iter(self._reservations))] <= now
        ):
            with self._changing(TenantShare(first.name, first.weight)):
                del self._reservations[first]

    def _stop_waiting(self, waiter: _Waiter) -> None:
        if waiter in self._waiters:
            with self._changing(waiter.lease.tenant) as account:
                del account.waiters[waiter], self._waiters[waiter]

    def _remove(self, lease: "Lease", amount: int) -> None:
        if amount:
            self.used -= amount
            lease.amount -= amount
            with self._changing(lease.tenant) as account:
                account.held -= amount
        while waiter := self._next_waiter():
            self._grant(waiter.lease, waiter.amount)
            self._stop_waiting(waiter)
            waiter.granted.set()

    def _next_waiter(self) -> _Waiter | None:
        """The first that fits, in fair order. Trying the oldest too keeps it from starving."""
        for account in self._queue[:MAX_TRIED]:
            smallest = math.inf  # the smallest amount that did not fit
            for waiter in account.waiters:
                if waiter.amount < smallest and self._fits(
                    waiter.lease.tenant, waiter.amount, waiter
                ):
                    return waiter
                if (smallest := min(smallest, waiter.amount)) == 1:
                    break
        oldest = next(iter(self._waiters), None)
        return oldest if oldest and self._fits(oldest.lease.tenant, oldest.amount, oldest) else None


class Lease:
    """Part of a budget, released at the end of a `with` block."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.tenant = current_tenant.get()
        self.amount = 0

    def grow(self, amount: int) -> None:
        self._budget._add(self, amount)

    def grow_if_spare(self, amount: int) -> bool:
        """For optional uses: grows only if half of the budget stays free, and says if it did."""
        budget = self._budget
        spare = budget.used + amount <= budget.capacity // 2
        if spare:
            budget._grant(self, amount)
        return spare

    def overdraw(self, amount: int) -> None:
        """For work that is under way: it may overdraw the budget, which then admits no more."""
        budget = self._budget
        if budget.used + amount > budget.capacity * OVERDRAFT:
            self.grow(amount)
        else:
            budget.check(self.amount + amount)
            budget._grant(self, amount)

    def move_to(self, tenant: TenantShare) -> None:
        """Counts what it holds against another share. If that is refused, it holds nothing."""
        amount = self.amount
        self.release()
        self.tenant = tenant
        self.grow(amount)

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
