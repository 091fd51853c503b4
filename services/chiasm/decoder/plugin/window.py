"""Which of the units that prompts still have to read are staged now.

The choice is made anew whenever a prompt moves, and may take back what was staged ahead. The first
prompt in line therefore always gets what it needs next, and prompts that are larger than the budget
pass through it without ever waiting for each other in a circle.
"""

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

MAX_UNITS = 512  # each staged unit is an open file
# Staging ahead stops at this share of the limits, so that a new prompt seldom displaces any of it.
AHEAD_SHARE = 1 / 2


class Claim(NamedTuple):
    """One request's need of one unit. Claims with one name share their room."""

    request_id: str
    name: str
    num_bytes: int


@dataclass(frozen=True)
class Demand:
    """One request's claims on the units that it has yet to read."""

    urgent: Sequence[Claim]  # the request is blocked until all of these are staged
    ahead: Sequence[Claim]  # all of its claims, in prompt order


def choose(
    demands: Sequence[Demand],
    capacity: int,
    *,
    held: Container[Claim],
    loading: Iterable[Claim],
    in_engine: Container[str],
    encoding: Container[Claim] = (),
) -> list[Claim]:
    """The claims to hold, the most pressing first.

    `demands` are in order of priority. `held` is the last choice, and `loading` the part of it that
    workers may be reading. `in_engine` names the units that the engine's own cache has, and
    `encoding` the claims that wait for an encoder.
    """
    # A request that waits for an encoder has no use for its room yet, so others go first.
    demands = sorted(demands, key=lambda demand: any(claim in encoding for claim in demand.urgent))
    window = _Window(capacity)
    window.add(list(loading))
    all_served = True
    for demand in demands:
        # No later demand passes one that does not fit, or a large one could wait for ever.
        if not (window.fits(demand.urgent) or window.is_empty):
            all_served = False
            break
        window.add(demand.urgent)

    # Every request's first unit, then every request's second, and so on.
    in_turns = list(filter(None, chain.from_iterable(zip_longest(*(d.ahead for d in demands)))))
    for claim in in_turns:
        if claim in held and window.fits([claim]):
            window.add([claim])
    if all_served:
        for claim in in_turns:
            if claim.name in in_engine:
                continue
            if not window.fits([claim], AHEAD_SHARE):
                break
            window.add([claim])
    return list(window.claims)


class _Window:
    def __init__(self, capacity: int) -> None:
        self.claims: dict[Claim, None] = {}
        self._capacity = capacity
        self._names: set[str] = set()
        self._num_bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self.claims

    def fits(self, claims: Collection[Claim], share: float = 1) -> bool:
        new = self._new_sizes(claims)
        return not new or (
            self._num_bytes + sum(new) <= self._capacity * share
            and len(self._names) + len(new) <= MAX_UNITS * share
        )

    def add(self, claims: Collection[Claim]) -> None:
        self._num_bytes += sum(self._new_sizes(claims))
        self._names.update(claim.name for claim in claims)
        self.claims.update(dict.fromkeys(claims))

    def _new_sizes(self, claims: Collection[Claim]) -> Collection[int]:
        return {c.name: c.num_bytes for c in claims if c.name not in self._names}.values()
