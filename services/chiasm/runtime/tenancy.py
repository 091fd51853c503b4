"""The tenant of the current request. The gateway sets it, and gRPC metadata passes it on."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

NAME_KEY, WEIGHT_KEY, BATCH_KEY = "chiasm-tenant", "chiasm-tenant-weight", "chiasm-batch"
BATCH_WEIGHT = 1e-6  # of its tenant's, so that a batch has next to no share of a contended budget
BATCH_PLACE = 2.0**52  # queue positions from here on are of batches
# For this long after a live request, batches work in short steps, since another may soon come.
LIVE_MEMORY_S = 30


@dataclass(frozen=True)
class TenantShare:
    name: str = "default"
    weight: float = 1  # its share under contention, relative to other tenants' weights
    is_batch: bool = False  # its work runs below every live request

    def for_batches(self) -> "TenantShare":
        return TenantShare(f"{self.name} (batches)", self.weight * BATCH_WEIGHT, is_batch=True)

    def headers(self) -> dict[str, str]:
        own = {NAME_KEY: self.name, WEIGHT_KEY: str(self.weight)}
        return own | {BATCH_KEY: "true"} if self.is_batch else own

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "TenantShare":
        weight = float(headers.get(WEIGHT_KEY, cls.weight))
        return cls(headers.get(NAME_KEY, cls.name), weight, BATCH_KEY in headers)


DEFAULT_SHARE = TenantShare()
current_tenant: ContextVar[TenantShare] = ContextVar("tenant", default=DEFAULT_SHARE)


class FairOrder:
    """Assigns queue positions by start-time fair queueing. Each tenant's work stays in order, and a
    tenant with nothing queued goes ahead of the others' backlogs. Batches come after all that."""

    def __init__(self) -> None:
        # Times here are virtual: work of a given cost lasts cost / weight.
        self._now = {False: 0.0, True: 0.0}  # of live work, and of batches
        self._ends: dict[TenantShare, float] = {}  # when each tenant's last queued work finishes
        self._sweep_at = 0

    def next_place(self, tenant: TenantShare) -> float:
        """The position that the tenant's next work would get. Lower positions run first."""
        return self._start(tenant) + BATCH_PLACE * tenant.is_batch

    def place(self, tenant: TenantShare, cost: float) -> float:
        """Gives that position to work of this cost."""
        place = self.next_place(tenant)
        weight = tenant.weight / BATCH_WEIGHT if tenant.is_batch else tenant.weight
        self._ends[tenant] = self._start(tenant) + cost / weight
        return place

    def note_begun(self, place: float) -> None:
        """Advances the virtual time to the position of the work that has just started."""
        is_batch = place >= BATCH_PLACE
        self._now[is_batch] = max(self._now[is_batch], place - BATCH_PLACE * is_batch)
        if len(self._ends) > self._sweep_at:  # seldom, since it walks all tenants
            self._ends = {t: end for t, end in self._ends.items() if end > self._now[t.is_batch]}
            self._sweep_at = 2 * len(self._ends)

    def _start(self, tenant: TenantShare) -> float:
        return max(self._now[tenant.is_batch], self._ends.get(tenant, 0))
