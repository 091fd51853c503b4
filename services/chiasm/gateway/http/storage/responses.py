"""/v1/responses/ID"""

import json

from starlette.responses import JSONResponse, Response

from chiasm.gateway.http.storage.routes import Call, Handler, listing
from chiasm.gateway.stored_turn import items_in
from chiasm.runtime.errors import InvalidRequest, NotFound
from chiasm.storage.responses import Response as StoredResponse


async def retrieve(call: Call) -> Response:
    if call.request.query_params.get("stream", "false").lower() != "false":
        raise InvalidRequest(
            "A stored response is not streamed.", "stream", "unsupported_parameter"
        )
    stored = await _named(call)
    fields = json.loads(stored.fields) | {"output": await items_in([stored.output])}
    if file_id := fields.pop("repeated", None):
        file = await call.storage.files.get(stored.tenant, file_id)
        call.responder.ctx.held_bytes.grow(file.content.num_bytes)
        fields |= json.loads(await call.storage.objects.read_bytes(file.content))
    return JSONResponse(fields)


async def delete(call: Call) -> Response:
    stored = await _named(call)
    await call.storage.responses.delete(stored)
    return JSONResponse({"id": stored.id, "object": "response", "deleted": True})


async def input_items(call: Call) -> Response:
    """Those of the whole conversation before its answer."""
    page, stored = call.page(20, 100), await _named(call)
    call.responder.ctx.held_bytes.grow(stored.chain_bytes)
    items = await items_in((await call.storage.responses.chain(stored))[:-1])
    items = items if page.is_ascending else items[::-1]
    ids = ["", *(item["id"] for item in items)]
    if page.after not in ids:
        raise InvalidRequest("after must be the id of one of the items.", "after")
    return JSONResponse(listing(page, items[ids.index(page.after) :]))


async def _named(call: Call) -> StoredResponse:
    response_id = call.request.path_params["id"]
    if not (stored := await call.storage.responses.find(call.account.name, response_id)):
        raise NotFound(f"There is no response {response_id[:100]!r}.", code="response_not_found")
    call.responder.ctx.held_bytes.grow(stored.num_bytes)
    return stored


ROUTES: dict[str, dict[str, Handler]] = {
    "/v1/responses/{id}": {"GET": retrieve, "DELETE": delete},
    "/v1/responses/{id}/input_items": {"GET": input_items},
}
