"""/v1/files, in OpenAI's shape or Anthropic's."""

import math
import mimetypes
import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from starlette.datastructures import FormData, UploadFile
from starlette.responses import JSONResponse, Response, StreamingResponse

from chiasm.gateway.http.responder import is_anthropics
from chiasm.gateway.http.storage.routes import Call, Handler, listing
from chiasm.gateway.http.storage.uploads import check_size, read_form
from chiasm.runtime.errors import InvalidRequest
from chiasm.storage.files import File
from chiasm.storage.objects import PART_BYTES
from chiasm.storage.rows import now

PURPOSES = ("assistants", "batch", "fine-tune", "vision", "user_data", "evals")
HOUR_S, DAY_S = 3600, 24 * 3600
BATCH_FILE_S, MAX_EXPIRY_S = 30 * DAY_S, 90 * DAY_S
MAX_NAME_CHARS = 255
UNKNOWN_TYPE = "application/octet-stream"


async def upload(call: Call) -> Response:
    call.responder.ctx.held_bytes.grow(PART_BYTES)
    async with read_form(call) as form:
        if not isinstance(given := form.get("file"), UploadFile):
            raise InvalidRequest("The form needs a file, with a filename.", "file")
        check_size(call, given.size or 0, math.inf)
        purpose = form.get("purpose", "user_data" if is_anthropics(call.request.scope) else "")
        if purpose not in PURPOSES:
            raise InvalidRequest(f"purpose must be one of {', '.join(PURPOSES)}.", "purpose")
        name = re.sub(r"[\x00-\x1f\x7f]", " ", given.filename or "")[:MAX_NAME_CHARS]
        seconds = _lifetime(form) or (BATCH_FILE_S if purpose == "batch" else None)
        expiry = seconds and now() + seconds

        async def pieces() -> AsyncIterator[bytes]:
            while piece := await given.read(PART_BYTES):
                yield piece

        file = File(call.account.name, name, str(purpose), _media_type(given, name), expiry)
        file = await call.storage.files.create(call.account, file, pieces())
    return JSONResponse(_shown(call, file))


async def list_files(call: Call) -> Response:
    query, is_theirs = call.request.query_params, is_anthropics(call.request.scope)
    if "before_id" in query:
        raise InvalidRequest("before_id is not supported.", "before_id", "unsupported_parameter")
    cursor = next((name for name in ("page", "after_id") if name in query), "after")
    page = call.page(20, 1000, cursor) if is_theirs else call.page(10_000, 10_000)
    purpose, ids = query.get("purpose", ""), query.getlist("ids") + query.getlist("ids[]")
    if purpose not in ("", "batch_output", *PURPOSES):
        raise InvalidRequest("There is no such purpose.", "purpose")
    files = await call.storage.files.page(call.account.name, page, purpose, ids)
    body = listing(page, [_shown(call, file) for file in files])
    following = {"next_page": body["last_id"] if body["has_more"] else None}
    return JSONResponse(body | following if is_theirs else body)


async def retrieve(call: Call) -> Response:
    return JSONResponse(_shown(call, await _named(call)))


async def delete(call: Call) -> Response:
    file = await _named(call)
    await call.storage.files.delete(file.tenant, file.id)
    if is_anthropics(call.request.scope):
        return JSONResponse({"id": file.id, "type": "file_deleted"})
    return JSONResponse({"id": file.id, "object": "file", "deleted": True})


async def content(call: Call) -> Response:
    file = await _named(call)
    call.responder.ctx.held_bytes.grow(min(PART_BYTES, file.content.num_bytes))
    parts = call.storage.objects.read(file.content)
    first = await anext(parts, b"")  # so that a store that is down gets its status

    async def all_parts() -> AsyncIterator[bytes]:
        yield first
        async for part in parts:
            yield part

    # A browser must not run what a tenant has uploaded.
    headers = {
        "content-length": str(file.content.num_bytes),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "x-content-type-options": "nosniff",
    }
    return StreamingResponse(all_parts(), headers=headers, media_type=UNKNOWN_TYPE)


async def _named(call: Call) -> File:
    return await call.storage.files.get(call.account.name, call.request.path_params["id"])


def _lifetime(form: FormData) -> int | None:
    for name in form.keys() & {"expires_after[seconds]", "expires_in_seconds"}:
        if not re.fullmatch("[0-9]{1,9}", text := str(form[name])) or not (
            HOUR_S <= int(text) <= MAX_EXPIRY_S
        ):
            raise InvalidRequest(f"{name} must be from {HOUR_S} to {MAX_EXPIRY_S}.", name)
        return int(text)
    if name := next((name for name in form if name.startswith("expires")), ""):
        raise InvalidRequest("Give an expiry as the field expires_after[seconds].", name[:100])
    return None


def _media_type(given: UploadFile, name: str) -> str:
    stated = (given.content_type or "").partition(";")[0].strip().lower()
    is_usable = stated != UNKNOWN_TYPE and re.fullmatch(r"[\w.+-]{1,60}/[\w.+-]{1,100}", stated)
    return stated if is_usable else mimetypes.guess_type(name)[0] or UNKNOWN_TYPE


def _shown(call: Call, file: File) -> dict[str, Any]:
    common = {"id": file.id, "filename": file.filename}
    if is_anthropics(call.request.scope):
        times = {"created_at": file.created_at, "expires_at": file.expires_at}
        dates = {k: t and datetime.fromtimestamp(t, UTC).isoformat() for k, t in times.items()}
        own = {"mime_type": file.media_type, "size_bytes": file.content.num_bytes}
        return {**common, "type": "file", "downloadable": True, **own, **dates}
    return {
        **common,
        "object": "file",
        "bytes": file.content.num_bytes,
        "purpose": file.purpose,
        "status": "processed",
        "created_at": file.created_at,
        "expires_at": file.expires_at,
    }


ROUTES: dict[str, dict[str, Handler]] = {
    "/v1/files": {"POST": upload, "GET": list_files},
    "/v1/files/{id}": {"GET": retrieve, "DELETE": delete},
    "/v1/files/{id}/content": {"GET": content},
}
