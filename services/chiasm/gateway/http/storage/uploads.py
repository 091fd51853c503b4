"""Reads a multipart upload into a temporary file."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from chiasm.gateway.http.storage.routes import Call
from chiasm.runtime.budget import Lease
from chiasm.runtime.errors import InvalidRequest, StorageUnavailable, TooLarge

FORM_BYTES = 16 * 1024  # allowed for the other fields and the boundaries
MAX_FIELDS = 16


@asynccontextmanager
async def read_form(call: Call) -> AsyncIterator[FormData]:
    headers = call.request.headers
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("Send the file as multipart/form-data.", "file")
    room = await call.storage.files.room(call.account)
    check_size(call, int(headers.get("content-length", 0)) - FORM_BYTES, room)
    with call.admission.upload_bytes.take() as held:
        parser = MultiPartParser(
            headers,
            _body(call, room, held),
            max_files=1,
            max_fields=MAX_FIELDS,
            max_part_size=FORM_BYTES,
        )
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise InvalidRequest(f"The form cannot be read: {str(error)[:100]}") from None
        except OSError:
            raise StorageUnavailable("The gateway's disk is full. Try again later.") from None
        try:
            yield form
        finally:
            await form.close()


def check_size(call: Call, num_bytes: int, room: float) -> None:
    if num_bytes > (most := call.admission.options.max_file_bytes):
        raise TooLarge(f"The file is over the limit of {most:,} bytes (--max-file-bytes).", "file")
    if num_bytes > room:
        raise call.account.refusal()


async def _body(call: Call, room: int, held: Lease) -> AsyncGenerator[bytes, None]:
    pieces, timeout_s = call.request.stream(), call.admission.options.client_timeout
    while True:
        try:
            async with asyncio.timeout(timeout_s):
                piece = await anext(pieces, None)
        except TimeoutError:
            raise InvalidRequest(f"The upload stalled for {timeout_s:g} s.") from None
        if piece is None:
            return
        check_size(call, held.amount + len(piece) - FORM_BYTES, room)
        held.grow(len(piece))
        yield piece
