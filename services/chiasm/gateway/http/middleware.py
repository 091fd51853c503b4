"""Plain ASGI middleware, which unlike Starlette's base class lets disconnects through."""

import re
import uuid
from collections.abc import Awaitable, Container, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chiasm.gateway.access_log import note_refused_key
from chiasm.gateway.http.responder import error_response, is_anthropics
from chiasm.gateway.tenants import Tenant, Tenants
from chiasm.runtime.errors import Forbidden, NotFound, Unauthorized
from chiasm.runtime.telemetry.logs import request_id
from chiasm.runtime.tenancy import current_tenant

USABLE_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
PROBE_PATHS = ("/health", "/ready", "/metrics")


@dataclass
class RequestIds:
    """Gives each request an id, the client's own if it is usable, and sends it back."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        chosen = given if USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        request_id.set(chosen)

        names = [b"x-request-id", b"request-id"] if is_anthropics(scope) else [b"x-request-id"]

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *((n, chosen.encode()) for n in names)]
            return send(message)

        await self.app(scope, receive, send_with_id)


@dataclass
class ApiKeys:
    """Guards every path but the open ones, so a new route is closed until it is listed. The
    request's tenant goes into its scope."""

    app: ASGIApp
    tenants: Tenants
    open_paths: Container[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["path"] not in self.open_paths:
            given = _given_keys(Headers(scope=scope))
            if tenant := next(filter(None, map(self.tenants.find, given)), None):
                scope["tenant"] = tenant
                current_tenant.set(tenant.share)
            else:
                note_refused_key(scope, "wrong_key" if given else "no_key")
                advice = "Send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
                app = error_response(Unauthorized(advice), scope)
        await app(scope, receive, send)


def tenant_of(scope: Scope) -> Tenant:
    return scope.get("tenant") or Tenant()


class OwnPagesOnly:
    """For a gateway with no key. A browser lets any page send it requests, and read the answers too
    if the page's own name is made to resolve to this machine."""

    def __init__(self, app: ASGIApp, allowed_origins: Sequence[str], *, is_local: bool) -> None:
        self._app, self._origins, self._is_local = app, allowed_origins, is_local
        self._names = {"localhost", *(urlsplit(origin).hostname for origin in allowed_origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        is_own = origin is None or origin in self._origins or origin.partition("://")[2] == host
        if not is_own or (self._is_local and not self._is_own_name(host)):
            advice = "Add its origin to --allowed-origins, or give the gateway an --api-key."
            who = "for this host name" if is_own else "from this web page"
            app = error_response(Forbidden(f"Requests {who} are not allowed. {advice}"), scope)
        await app(scope, receive, send)

    def _is_own_name(self, host: str) -> bool:
        """An address cannot be made to resolve elsewhere, and browsers keep .localhost local."""
        name = re.sub(r":\d*$", "", host)
        is_address = re.fullmatch(r"[\d.]*|\[.*\]", name)
        return bool(is_address) or name in self._names or name.endswith(".localhost")


def _given_keys(headers: Headers) -> list[bytes]:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    keys = [key] if scheme.lower() == "bearer" else []
    if "x-api-key" in headers:
        keys.append(headers["x-api-key"])
    return [key.strip().encode("latin-1") for key in keys]


@dataclass
class ProbePort:
    """Keeps the API off the probe port, which has no TLS, and /metrics off the public port."""

    app: ASGIApp
    port: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope["path"], self.app
        on_probe_port = scope["server"][1] == self.port
        belongs_here = path in PROBE_PATHS if on_probe_port else path != "/metrics"
        if not belongs_here:
            app = error_response(NotFound("That route is on the gateway's other port."), scope)
        await app(scope, receive, send)
