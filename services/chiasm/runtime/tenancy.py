"""The tenant of the current request. The gateway sets it, and gRPC metadata passes it on."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

NAME_KEY, WEIGHT_KEY = "chiasm-tenant", "chiasm-tenant-weight"


@dataclass(frozen=True)
class TenantShare:
    name: str = "default"
    weight: float = 1  # its share under contention, relative to other tenants' weights

    def headers(self) -> dict[str, str]:
        return {NAME_KEY: self.name, WEIGHT_KEY: str(self.weight)}

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "TenantShare":
        return cls(headers.get(NAME_KEY, cls.name), float(headers.get(WEIGHT_KEY, cls.weight)))


DEFAULT_SHARE = TenantShare()
current_tenant: ContextVar[TenantShare] = ContextVar("tenant", default=DEFAULT_SHARE)


class FairOrder:
    """Assigns queue positions by start-time fair queueing. Each tenant's work stays in order, and a
    tenant with nothing queued goes ahead of the others' backlogs."""

    def __init__(self) -> None:
        # Times here are virtual: work of a given cost lasts cost / weight.
        self._now = 0.0
        self._ends: dict[str, float] = {}  # when each tenant's last queued work finishes
        self._sweep_at = 0

    def next_place(self, tenant: TenantShare) -> float:
        """The position that the tenant's next work would get. Lower positions run first."""
        return max(self._now, self._ends.get(tenant.name, 0))

    def place(self, tenant: TenantShare, cost: float) -> float:
        """Gives that position to work of this cost."""
        start = self.next_place(tenant)
        self._ends[tenant.name] = start + cost / tenant.weight
        return start

    def note_begun(self, place: float) -> None:
        """Advances the virtual time to the position of the work that has just started."""
        self._now = max(self._now, place)
        if len(self._ends) > self._sweep_at:  # seldom, since it walks all tenants
            self._ends = {name: end for name, end in self._ends.items() if end > self._now}
            self._sweep_at = 2 * len(self._ends)
