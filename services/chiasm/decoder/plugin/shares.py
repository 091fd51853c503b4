"""Which running sequence gives way to a tenant that is below its share of the engine's batch."""

from collections import Counter
from collections.abc import Iterable

from chiasm.runtime.tenancy import TenantShare


class Shares:
    def __init__(self, running: Iterable[TenantShare]) -> None:
        """`running` has the tenant of each sequence in the batch."""
        self._counts = Counter(running)
        # A tenant never loses its only sequence, so every answer that has begun goes on. Batches
        # give way first, and wholly.
        givers = [tenant for tenant in self._counts if tenant.is_batch]
        givers = givers or [tenant for tenant, count in self._counts.items() if count > 1]
        self.largest = max(givers, key=self._left_after_giving, default=None)

    def _left_after_giving(self, tenant: TenantShare) -> float:
        return (self._counts[tenant] - 1) / tenant.weight

    def is_owed(self, tenant: TenantShare) -> bool:
        """Whether `largest` should give this tenant a place. If so, it is not owed that back."""
        if self.largest is None or tenant.is_batch:
            return False
        if self.largest.is_batch:
            return True
        count = self._counts[tenant]
        return not count or (count + 1) / tenant.weight <= self._left_after_giving(self.largest)
