"""What a request meets first: the guards around the routes."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from chiasm.gateway.http import playground
from chiasm.gateway.http.headers import IGNORED, UNENFORCED
from chiasm.gateway.http.middleware import ApiKeys, OwnPagesOnly, ProbePort, RequestIds
from chiasm.gateway.settings import GatewayOptions
from chiasm.gateway.tenants import Tenants

OPEN_ROUTES = ("/health", "/ready", "/metrics", *playground.FILES)


def guarded(app: ASGIApp, options: GatewayOptions, tenants: Tenants) -> ASGIApp:
    if options.api_key or options.tenants:
        app = ApiKeys(app, tenants, OPEN_ROUTES)
    elif "*" not in options.allowed_origins:
        is_local = options.host in ("localhost", "::1") or options.host.startswith("127.")
        app = OwnPagesOnly(app, options.allowed_origins, is_local=is_local)
    if options.probe_port:
        app = ProbePort(app, options.probe_port)
    if options.allowed_origins:  # outside the key check, since a preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "server-timing", "retry-after", IGNORED, UNENFORCED],
        )
    return RequestIds(app)
