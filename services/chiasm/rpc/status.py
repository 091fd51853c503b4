"""Typed errors, to and from gRPC statuses."""

from typing import Any, NoReturn

import grpc
from grpc import StatusCode

from chiasm.errors import (
    InvalidRequest,
    MediaChanged,
    Overloaded,
    RequestError,
    TooLarge,
    Unavailable,
)

STATUS_CODES: dict[type[RequestError], StatusCode] = {
    InvalidRequest: StatusCode.INVALID_ARGUMENT,
    MediaChanged: StatusCode.ABORTED,
    TooLarge: StatusCode.OUT_OF_RANGE,
    Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: StatusCode.UNAVAILABLE,
    RequestError: StatusCode.INTERNAL,
}
ERROR_TYPES = {code: kind for kind, code in STATUS_CODES.items()}
MAX_MESSAGE_CHARS = 600  # a status travels in headers, which gRPC limits to 8 KiB


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: RequestError) -> NoReturn:
    metadata = (("chiasm-code", error.code), ("chiasm-param", error.param or ""))
    await context.abort(STATUS_CODES[type(error)], error.message[:MAX_MESSAGE_CHARS], metadata)


def to_error(role: str, failure: grpc.aio.AioRpcError) -> RequestError:
    """An error that the peer raised keeps its type. Any other means that the peer is lost."""
    metadata = {key: str(value) for key, value in failure.trailing_metadata() or ()}
    if "chiasm-code" not in metadata:
        return Unavailable(f"The connection to the {role} was lost ({failure.code().name}).")
    kind = ERROR_TYPES.get(failure.code(), RequestError)
    return kind(failure.details() or "", metadata["chiasm-param"] or None, metadata["chiasm-code"])
