"""Whose request is being served. The gateway sets it, and each call carries it on."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

NAME_KEY, WEIGHT_KEY = "chiasm-tenant", "chiasm-tenant-weight"


@dataclass(frozen=True)
class Owner:
    name: str = "default"
    weight: float = 1  # its share under contention, against the others' weights

    def headers(self) -> dict[str, str]:
        return {NAME_KEY: self.name, WEIGHT_KEY: str(self.weight)}

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Owner":
        return cls(headers.get(NAME_KEY, cls.name), float(headers.get(WEIGHT_KEY, cls.weight)))


DEFAULT_OWNER = Owner()
owner: ContextVar[Owner] = ContextVar("owner", default=DEFAULT_OWNER)


class FairOrder:
    """Places in a queue, by start-time fair queueing: a tenant's work stays in its own order, and
    a newcomer's goes before the backlog of any other."""

    def __init__(self) -> None:
        self._now = 0.0
        self._ends: dict[str, float] = {}  # of each tenant's last work

    def place(self, cost: float) -> float:
        tenant = owner.get()
        start = max(self._now, self._ends.get(tenant.name, 0))
        self._ends[tenant.name] = start + cost / tenant.weight
        return start

    def note_begun(self, place: float) -> None:
        self._now = max(self._now, place)
        self._ends = {name: end for name, end in self._ends.items() if end > self._now}
