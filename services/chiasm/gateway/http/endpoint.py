"""What every route that does work goes through: admission, the body, cancellation and errors."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from chiasm.gateway.context import RequestContext
from chiasm.gateway.http.access_log import note_request
from chiasm.gateway.http.headers import INLINE
from chiasm.gateway.http.responder import ClientGone, HttpResponder
from chiasm.gateway.settings import GatewayOptions
from chiasm.gateway.tenants import Tenant
from chiasm.runtime.budget import Budget
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import Overloaded, RequestError
from chiasm.runtime.lifecycle import Lifecycle
from chiasm.runtime.telemetry import traces

log = logging.getLogger(__name__)

CLIENT_CLOSED = 499  # nginx's status for a client that left; only logged and counted

Handler: TypeAlias = Callable[[HttpResponder, dict[str, Any]], Awaitable[None]]


class Admission:
    """The gateway's limits on open requests and on the bytes that they hold."""

    def __init__(self, options: GatewayOptions) -> None:
        self.options = options
        self.lifecycle = Lifecycle("gateway")
        self.requests = Budget(options.max_requests, "max-requests")
        self.held_bytes = Budget(options.max_held_bytes, "max-held-bytes")
        self._num_open = Counter[str]()  # by tenant

    @contextmanager
    def admit(self, tenant: Tenant) -> Iterator[None]:
        name, limit = tenant.share.name, tenant.max_requests
        if limit and self._num_open[name] >= limit:
            message = f"Your tenant is at its limit of {limit} open requests. Try again shortly."
            raise Overloaded(message, code="tenant_limit")
        with self.requests.take(1):
            self._num_open[name] += 1
            try:
                yield
            finally:
                self._num_open[name] -= 1


@dataclass(frozen=True)
class Endpoint:
    """One POST route, as a raw ASGI app, so that the handler decides when the response starts."""

    route: str
    handler: Handler
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, outcome = CLIENT_CLOSED, "cancelled"
        with (
            traces.serving(f"POST {self.route}", Headers(scope=scope)) as span,
            self.admission.held_bytes.take() as held_bytes,
        ):
            ctx = RequestContext(held_bytes, tenant=scope.get("tenant", Tenant()))
            ctx.wants_inline = Headers(scope=scope).get(INLINE, "").lower() in ("true", "1")
            responder = HttpResponder(scope, receive, send, self.admission.options, ctx)
            with suppress(ClientGone):
                error = await self._serve(responder)
                await responder.end(error)
                status, outcome = (error.http_status, error.code) if error else (200, "ok")
            traces.note_outcome(span, outcome)
        note_request(scope, self.route, status, outcome, ctx)

    async def _serve(self, responder: HttpResponder) -> RequestError | None:
        try:
            with self.admission.lifecycle.working(), self.admission.admit(responder.ctx.tenant):
                body = await responder.read_json()
                async with in_background(responder.watch_client()):
                    await self.handler(responder, body)
        except RequestError as error:
            if error.http_status >= 500:
                log.warning("%s", error)
            return error.detached()
        except ClientGone:
            raise
        except Exception:
            log.exception("a request failed")
            return RequestError("The gateway failed; see its log.")
        return None
