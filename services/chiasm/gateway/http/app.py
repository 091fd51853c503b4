"""The routes."""

from functools import cache
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from chiasm import __version__
from chiasm.gateway.api.routes import WORK_ROUTES
from chiasm.gateway.dispatch import Dispatcher
from chiasm.gateway.fleet.fleet import Fleet, OneModel
from chiasm.gateway.http import playground
from chiasm.gateway.http.endpoint import Endpoint
from chiasm.gateway.http.model_list import model_routes
from chiasm.gateway.http.openapi import openapi_document
from chiasm.gateway.http.responder import error_format, error_response
from chiasm.gateway.http.scrape import scrape
from chiasm.gateway.stored_files import NO_STORAGE
from chiasm.runtime.errors import NotFound, RequestError


def build_app(fleet: Fleet | OneModel, dispatcher: Dispatcher) -> ASGIApp:
    router, admission = fleet.router, dispatcher.admission
    endpoints = {path: Endpoint(path, dispatcher) for path in WORK_ROUTES}
    cached_openapi = cache(openapi_document)

    async def version(request: Request) -> Response:
        return JSONResponse({"version": __version__})

    def openapi(request: Request) -> Response:  # not async, so Starlette runs it in a thread
        return JSONResponse(cached_openapi())

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(request: Request) -> Response:
        with admission.lifecycle.working():
            fleet.check_ready()
        if request.query_params.get("models") == "all":
            for variant in router.variants:
                variant.loaded().check_ready()
        return JSONResponse({"status": "ready"})

    async def metrics(request: Request) -> Response:
        return Response(await scrape(router.variants), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [
        # `dispatch` serves these. The router needs them only for its 405s and redirects.
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
        *playground.routes(router),
        *model_routes(router),
        *_storage_routes(dispatcher),
        Route("/version", version),
        Route("/openapi.json", openapi),
        Route("/health", health),
        Route("/ready", ready),
        Route("/metrics", metrics),
    ]
    handlers = {RequestError: _report, HTTPException: _report_route}
    app = Starlette(routes=routes, exception_handlers=handlers)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """Calls POST endpoints directly, since Starlette's middleware would run for every token."""
        target: ASGIApp = endpoints.get(scope["path"], app) if scope["method"] == "POST" else app
        await target(scope, receive, send)

    return dispatch


def _storage_routes(dispatcher: Dispatcher) -> list[Route]:
    async def refuse(request: Request) -> Response:
        raise NotFound(NO_STORAGE, code="no_storage")

    if not (storage := dispatcher.storage):
        paths = ("/v1/files{rest:path}", "/v1/batches{rest:path}", "/v1/responses/{rest:path}")
        return [Route(path, refuse, methods=["GET", "POST", "DELETE"]) for path in paths]
    from chiasm.gateway.http.storage import batches, files, responses
    from chiasm.gateway.http.storage.routes import StorageEndpoint

    return [
        Route(path, StorageEndpoint(path, handlers, storage, dispatcher), methods=list(handlers))
        for path, handlers in (files.ROUTES | batches.ROUTES | responses.ROUTES).items()
    ]


async def _report(request: Request, error: Any) -> Response:
    return error_response(error, request.scope)


async def _report_route(request: Request, failure: Any) -> Response:
    code = "method_not_allowed" if failure.status_code == 405 else None
    error = NotFound(f"There is no route {request.method} {request.url.path[:100]}.", code=code)
    return JSONResponse(error_format(request.scope)(error), failure.status_code, failure.headers)
