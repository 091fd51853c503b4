"""/v1/models, in OpenAI's shape or Anthropic's."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from chiasm.gateway.fleet.router import Router
from chiasm.gateway.fleet.variant import Variant
from chiasm.gateway.http.middleware import tenant_of
from chiasm.gateway.http.responder import is_anthropics
from chiasm.gateway.pipeline.generation import system_fingerprint


def model_routes(router: Router) -> list[Route]:
    started = int(time.time())

    def card(name: str, request: Request) -> dict[str, Any]:
        name, variants = router.find(name, tenant_of(request.scope))
        ours = describe(name, variants)
        if is_anthropics(request.scope):
            times = {"created_at": datetime.fromtimestamp(started, UTC).isoformat()}
            names = {"id": name, "type": "model", "display_name": name}
            return {**names, **times, "max_input_tokens": ours["max_model_len"], **ours}
        return {"id": name, "object": "model", "created": started, "owned_by": "chiasm", **ours}

    async def list_models(request: Request) -> Response:
        names = router.names(tenant_of(request.scope))
        listing = {"object": "list", "data": [card(name, request) for name in names]}
        first, last = (names[0], names[-1]) if names else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        return JSONResponse(listing | page if is_anthropics(request.scope) else listing)

    async def get_model(request: Request) -> Response:
        return JSONResponse(card(request.path_params["name"], request))

    return [Route("/v1/models", list_models), Route("/v1/models/{name:path}", get_model)]


def describe(name: str, variants: Sequence[Variant]) -> dict[str, Any]:
    """What holds for a name whichever of its variants answers. What is not known yet is None."""
    decoders = {v: v.loaded().decoder_description() for v in variants if v.has_decoder}
    kinds = [["text", *v.pipeline.model.family.media.kinds] for v in variants if v.pipeline]
    fingerprints = {v: system_fingerprint(v.owner, decoder) for v, decoder in decoders.items()}
    card = {
        "ready": any(variant.is_ready for variant in variants),
        "input_modalities": [k for k in kinds[0] if all(k in own for own in kinds)]
        if kinds
        else None,
        "task": next((variant.loaded().task for variant in decoders), None),
        "max_model_len": min((d.max_model_len for d in decoders.values()), default=None),
        "dtype": "+".join(sorted({d.dtype for d in decoders.values()})) or None,
        "weights_id": "+".join(sorted({d.weights_id for d in decoders.values()})) or None,
        "variants": [
            {
                "id": variant.listed.id,
                "weight": variant.listed.weight,
                "ready": variant.is_ready,
                "system_fingerprint": fingerprints.get(variant),
            }
            for variant in variants
        ],
    }
    is_adapter = name not in variants[0].listed.names
    return card | {"parent": variants[0].owner.model} if is_adapter else card
