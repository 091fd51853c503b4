"""/v1/batches"""

from typing import Any

from starlette.responses import JSONResponse, Response

from chiasm.gateway.api.batch_request import BatchRequest
from chiasm.gateway.batches.lines import ROUTES as ENDPOINTS
from chiasm.gateway.batches.validation import MAX_FILE_BYTES
from chiasm.gateway.http.storage.routes import Call, Handler, listing
from chiasm.runtime.errors import InvalidRequest, TooLarge
from chiasm.storage.batches import SERVED, Batch
from chiasm.storage.rows import now

LATER_FIELDS = (
    *("errors", "output_file_id", "error_file_id", "in_progress_at", "finalizing_at"),
    *("completed_at", "failed_at", "expired_at", "cancelling_at", "cancelled_at"),
)


async def create(call: Call) -> Response:
    asked = BatchRequest.parse(await call.responder.read_json())
    if asked.endpoint not in ENDPOINTS:
        raise InvalidRequest(f"endpoint must be one of {', '.join(ENDPOINTS)}.", "endpoint")
    file = await call.storage.files.get(call.account.name, asked.input_file_id)
    if file.purpose != "batch":
        raise InvalidRequest("Upload the file with the purpose batch.", "input_file_id")
    if file.content.num_bytes > MAX_FILE_BYTES:
        raise TooLarge(f"A batch's file has at most {MAX_FILE_BYTES:,} bytes.", "input_file_id")
    details = {"metadata": asked.metadata, "created_at": now(), SERVED: call.model_names()}
    batch = Batch(file.tenant, asked.endpoint, file.id, asked.output_expires_after.seconds, details)
    await call.storage.batches.create(call.account, batch)
    return JSONResponse(_shown(batch))


async def list_batches(call: Call) -> Response:
    page = call.page(20, 100)
    batches = await call.storage.batches.page(call.account.name, page)
    return JSONResponse(listing(page, list(map(_shown, batches))))


async def retrieve(call: Call) -> Response:
    batch_id = call.request.path_params["id"]
    return JSONResponse(_shown(await call.storage.batches.get(call.account.name, batch_id)))


async def cancel(call: Call) -> Response:
    batch_id = call.request.path_params["id"]
    return JSONResponse(_shown(await call.storage.batches.cancel(call.account.name, batch_id)))


def _shown(batch: Batch) -> dict[str, Any]:
    counts = {
        "total": batch.num_lines,
        "completed": batch.num_completed,
        "failed": batch.num_failed,
    }
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model or None,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": batch.status,
        "expires_at": batch.expires_at,
        "request_counts": counts,
        **dict.fromkeys(LATER_FIELDS),
        **{name: value for name, value in batch.details.items() if name != SERVED},
    }


ROUTES: dict[str, dict[str, Handler]] = {
    "/v1/batches": {"POST": create, "GET": list_batches},
    "/v1/batches/{id}": {"GET": retrieve},
    "/v1/batches/{id}/cancel": {"POST": cancel},
}
