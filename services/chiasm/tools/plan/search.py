"""The least hardware that meets a load, and the highest rate on given hardware."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from chiasm.tools.plan.topologies import Outcome, System

MAX_REPLICAS = 2000
TINY_RATE, HUGE_RATE = 1e-4, 1e5
WORTHWHILE_GAIN = 1.1  # a more complex layout must win by this factor, the estimates' precision


@dataclass(frozen=True)
class Sizing:
    system: System
    rate: float
    replicas: dict[str, int]
    outcome: Outcome

    @property
    def price(self) -> float:
        return self.system.price(self.replicas)

    @property
    def bottleneck(self) -> str:
        """The busiest of the pools that have GPUs."""
        return max(self.replicas, key=self.outcome.utilisation.__getitem__)


def size(system: System, rate: float, budget: float = math.inf) -> Sizing | None:
    """Adds replicas one by one, each to the pool that is short."""
    replicas = dict.fromkeys(system.pools, 1)
    while system.price(replicas) <= budget and sum(replicas.values()) <= MAX_REPLICAS:
        outcome = system.outcome(rate, replicas)
        if not (short := system.short_pool(outcome)):
            return Sizing(system, rate, replicas, outcome)
        replicas[short] += 1
    return None


def highest_rate(system: System, budget: float) -> Sizing | None:
    low, high, best = TINY_RATE, HUGE_RATE, size(system, TINY_RATE, budget)
    while best and high > low * 1.005:
        middle = math.sqrt(low * high)
        if found := size(system, middle, budget):
            low, best = middle, found
        else:
            high = middle
    return best


def cheapest(systems: Iterable[System], rate: float) -> Sizing | None:
    found = filter(None, (size(system, rate) for system in systems))
    return min(found, key=lambda sizing: sizing.price, default=None)


def quickest(systems: Iterable[System], budget: float) -> Sizing | None:
    found = filter(None, (highest_rate(system, budget) for system in systems))
    return max(found, key=lambda sizing: sizing.rate, default=None)


def simplest_good(sizings: Iterable[Sizing], rate: float) -> Sizing | None:
    """The simplest sizing that reaches the rate and that no other clearly beats."""
    enough = [sizing for sizing in sizings if sizing.rate * 1.005 >= rate]
    best = max((sizing.rate for sizing in enough), default=0)
    return next((sizing for sizing in enough if sizing.rate * WORTHWHILE_GAIN >= best), None)
