"""The gateway's limits on open requests and on the bytes that they hold."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from chiasm.gateway.settings import GatewayOptions
from chiasm.gateway.tenants import Tenant
from chiasm.runtime.budget import Budget, Lease
from chiasm.runtime.errors import Overloaded
from chiasm.runtime.lifecycle import Lifecycle
from chiasm.runtime.tenancy import current_tenant


class Admission:
    def __init__(self, options: GatewayOptions) -> None:
        self.options = options
        self.lifecycle = Lifecycle("gateway")
        self.requests = Budget(options.max_requests, "max-requests")
        self.held_bytes = Budget(options.max_held_bytes, "max-held-bytes")
        self.storage_requests = Budget(options.max_storage_requests, "max-storage-requests")
        self.upload_bytes = Budget(options.max_upload_bytes, "max-upload-bytes")
        self._num_open = Counter[str]()  # by tenant
        self._open_models: dict[str, Counter[str]] = {}  # the same, by tenant and model

    @contextmanager
    def admit(self, tenant: Tenant) -> Iterator[Lease]:
        name, limit = tenant.share.name, tenant.max_requests
        if limit and self._num_open[name] >= limit:
            message = f"Your tenant is at its limit of {limit} open requests. Try again shortly."
            raise Overloaded(message, code="tenant_limit")
        with self.requests.take(1) as place:
            self._num_open[name] += 1
            try:
                yield place
            finally:
                self._num_open[name] -= 1

    @contextmanager
    def of_model(self, model: str, *leases: Lease) -> Iterator[None]:
        """Divides the tenant's fair share among the models that it is using. Requests that pile up
        at one model then leave room for the others'."""
        share = current_tenant.get()  # which for a batch is not the tenant's own
        models = self._open_models.setdefault(share.name, Counter())
        models[model] += 1
        try:
            for lease in leases:
                lease.move_to(
                    replace(share, name=f"{share.name}\n{model}", weight=share.weight / len(models))
                )
            yield
        finally:
            models[model] -= 1
            if not models[model]:
                del models[model]
            if not models:
                del self._open_models[share.name]
