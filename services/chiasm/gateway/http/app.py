"""The routes."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from chiasm import __version__
from chiasm.gateway.api import tokenize
from chiasm.gateway.api.anthropic import routes as anthropic
from chiasm.gateway.api.fields import model_name
from chiasm.gateway.api.openai import chat, completions, responses
from chiasm.gateway.http import playground
from chiasm.gateway.http.endpoint import Admission, Endpoint
from chiasm.gateway.http.openapi import openapi_document
from chiasm.gateway.http.responder import error_format, error_response, is_anthropics
from chiasm.gateway.http.scrape import scrape
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.runtime.errors import NotFound, RequestError, Unavailable

WORK_ROUTES = {
    "/v1/chat/completions": chat.handle,
    "/v1/responses": responses.handle,
    "/v1/completions": completions.handle,
    "/v1/messages": anthropic.create,
    "/v1/messages/count_tokens": anthropic.count_tokens,
    "/tokenize": tokenize.handle,
    "/detokenize": tokenize.detokenize,
}


def build_app(pipeline: Pipeline, admission: Admission, other_metrics: Sequence[str]) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    started, cached_openapi = int(time.time()), cache(openapi_document)
    endpoints = {
        route: Endpoint(route, partial(handler, pipeline), admission)
        for route, handler in WORK_ROUTES.items()
    }
    # `dispatch` serves these. The router needs them only for its 405s and redirects.
    for route, endpoint in endpoints.items():
        app.add_route(route, endpoint, methods=["POST"])  # type: ignore[arg-type]

    playground.add_playground(app, pipeline)

    def card(name: str, request: Request) -> dict[str, Any]:
        try:
            decoder = pipeline.decoder_description()
            context, dtype, weights = decoder.max_model_len, decoder.dtype, decoder.weights_id
        except Unavailable:
            context, dtype, weights = None, None, None
        if is_anthropics(request.scope):
            times = {"created_at": datetime.fromtimestamp(started, UTC).isoformat()}
            names = {"id": name, "type": "model", "display_name": name}
            return {**names, **times, "max_input_tokens": context}
        fixed = {"object": "model", "created": started, "owned_by": "chiasm"}
        parent = {"parent": pipeline.model.names[0]} if name in pipeline.model.adapters else {}
        ours = {"max_model_len": context, "dtype": dtype, "weights_id": weights}
        return {"id": name, **fixed, **ours, **parent}

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        names = [*pipeline.model.names, *pipeline.model.adapters]
        listing = {"object": "list", "data": [card(name, request) for name in names]}
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JSONResponse(listing | page if is_anthropics(request.scope) else listing)

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        return JSONResponse(card(model_name(pipeline.model, name), request))

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/openapi.json")
    def openapi() -> Response:  # not async, so the framework runs it in a thread
        return JSONResponse(cached_openapi())

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "alive"})

    @app.get("/ready")
    async def ready() -> Response:
        with admission.lifecycle.working():
            pipeline.check_ready()
        return JSONResponse({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(other_metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(RequestError)
    async def report(request: Request, error: RequestError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def report_route(request: Request, failure: HTTPException) -> Response:
        code = "method_not_allowed" if failure.status_code == 405 else None
        error = NotFound(f"There is no route {request.method} {request.url.path[:100]}.", code=code)
        return JSONResponse(
            error_format(request.scope)(error), failure.status_code, failure.headers
        )

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """Calls POST endpoints directly, since FastAPI's middleware would run for every token."""
        target: ASGIApp = endpoints.get(scope["path"], app) if scope["method"] == "POST" else app
        await target(scope, receive, send)

    return dispatch
