"""What a request meets first: the guards, and then the routes once the model is known."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from chiasm.gateway.http import playground
from chiasm.gateway.http.headers import IGNORED, UNENFORCED
from chiasm.gateway.http.middleware import ApiKeys, OwnPagesOnly, ProbePort, RequestIds
from chiasm.gateway.http.responder import error_response
from chiasm.gateway.http.scrape import scrape
from chiasm.gateway.settings import GatewayOptions
from chiasm.gateway.tenants import Tenants
from chiasm.runtime.errors import Unavailable

OPEN_ROUTES = ("/health", "/ready", "/metrics", *playground.FILES)


class Front:
    def __init__(self, options: GatewayOptions) -> None:
        self.routes: ASGIApp = _starting
        self._app = _guarded(lambda *call: self.routes(*call), options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _starting(scope: Scope, receive: Receive, send: Send) -> None:
    """Serves while the gateway waits for a decoder to give it the model's files."""
    response: Response
    if scope["path"] == "/health":
        response = JSONResponse({"status": "alive"})
    elif scope["path"] == "/metrics":
        response = Response(await scrape(()), media_type=CONTENT_TYPE_PLAIN_0_0_4)
    else:
        response = error_response(Unavailable("No decoder is ready."), scope)
    await response(scope, receive, send)


def _guarded(app: ASGIApp, options: GatewayOptions) -> ASGIApp:
    if options.api_key or options.tenants:
        app = ApiKeys(app, Tenants(options), OPEN_ROUTES)
    elif "*" not in options.allowed_origins:
        is_local = options.host in ("localhost", "::1") or options.host.startswith("127.")
        app = OwnPagesOnly(app, options.allowed_origins, is_local=is_local)
    if options.probe_port:
        app = ProbePort(app, options.probe_port)
    if options.allowed_origins:  # outside the key check, since a preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "server-timing", "retry-after", IGNORED, UNENFORCED],
        )
    return RequestIds(app)
