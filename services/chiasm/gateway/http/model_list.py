"""/v1/models, in OpenAI's shape or Anthropic's."""

import time
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from chiasm.gateway.api.fields import model_name
from chiasm.gateway.http.responder import is_anthropics
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.runtime.errors import Unavailable


def model_routes(pipeline: Pipeline) -> list[Route]:
    started = int(time.time())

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
        kinds = {"input_modalities": ["text", *pipeline.model.family.media.kinds]}
        return {"id": name, **fixed, **ours, **kinds, **parent}

    async def list_models(request: Request) -> Response:
        names = [*pipeline.model.names, *pipeline.model.adapters]
        listing = {"object": "list", "data": [card(name, request) for name in names]}
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return JSONResponse(listing | page if is_anthropics(request.scope) else listing)

    async def get_model(request: Request) -> Response:
        name = model_name(pipeline.model, request.path_params["name"])
        return JSONResponse(card(name, request))

    return [Route("/v1/models", list_models), Route("/v1/models/{name:path}", get_model)]
