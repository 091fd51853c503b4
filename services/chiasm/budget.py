"""A bound on something that requests hold: bytes, tokens or slots."""

import asyncio
from types import TracebackType
from typing import Self

from prometheus_client import Counter, Gauge

from chiasm.errors import Overloaded, TooLarge

USED = Gauge("chiasm_budget_used", "How much of each bound is held now.", ["budget"])
CAPACITY = Gauge("chiasm_budget_capacity", "The size of each bound.", ["budget"])
REFUSALS = Counter("chiasm_budget_refusals", "Work refused because a bound was met.", ["budget"])


class Budget:
    """Not thread-safe: use it from one event loop."""

    def __init__(self, capacity: int, flag: str | None = None) -> None:
        """`flag` is the option that sets the capacity. It names the metrics and the refusals."""
        self.capacity = capacity
        self.used = 0
        self._flag = flag
        self._freed = asyncio.Event()
        if flag:
            CAPACITY.labels(flag).set(capacity)
            USED.labels(flag).set_function(lambda: self.used)
            REFUSALS.labels(flag)

    def take(self, amount: int = 0) -> "Hold":
        """Holds `amount` now, or refuses."""
        hold = Hold(self)
        hold.grow(amount)
        return hold

    async def wait_for(self, amount: int) -> "Hold":
        """Holds `amount` once it fits. A small amount passes a large one that still waits."""
        while amount <= self.capacity < self.used + amount:
            await self._freed.wait()
        return self.take(amount)

    def _add(self, amount: int, total_held: int) -> None:
        if total_held > self.capacity:
            raise TooLarge(
                f"This request needs {total_held:,} of the {self.capacity:,} "
                f"that --{self._flag} allows for all requests together."
            )
        if self.used + amount > self.capacity:
            if self._flag:
                REFUSALS.labels(self._flag).inc()
            raise Overloaded(f"The server is at its --{self._flag} limit. Try again shortly.")
        self.used += amount

    def _remove(self, amount: int) -> None:
        self.used -= amount
        self._freed.set()
        self._freed.clear()


class Hold:
    """A share of a budget, given back at the end of a `with` block."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.amount = 0

    def grow(self, amount: int) -> None:
        self._budget._add(amount, self.amount + amount)
        self.amount += amount

    def grow_if_spare(self, amount: int) -> bool:
        """Grows only while half of the budget stays free for work that cannot do without."""
        spare = self._budget.used + amount <= self._budget.capacity // 2
        if spare:
            self.grow(amount)
        return spare

    def shrink(self, amount: int) -> None:
        self._budget._remove(amount)
        self.amount -= amount

    def release(self) -> None:
        self.shrink(self.amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.release()
