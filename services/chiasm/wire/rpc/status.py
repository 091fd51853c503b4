"""Typed errors, to and from gRPC statuses."""

from typing import Any, NoReturn

import grpc
from grpc import StatusCode

from chiasm.runtime.errors import (
    InvalidRequest,
    MediaChanged,
    Overloaded,
    RequestError,
    TooLarge,
    Unavailable,
    UpstreamUnavailable,
)
from chiasm.wire.v1.common_pb2 import Failure

STATUS_CODES: dict[type[RequestError], StatusCode] = {
    InvalidRequest: StatusCode.INVALID_ARGUMENT,
    MediaChanged: StatusCode.ABORTED,
    TooLarge: StatusCode.OUT_OF_RANGE,
    Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: StatusCode.UNAVAILABLE,
    RequestError: StatusCode.INTERNAL,
}
ERROR_TYPES = {code: kind for kind, code in STATUS_CODES.items()}
_TYPES_BY_NUMBER = {code.value[0]: kind for code, kind in ERROR_TYPES.items()}
MAX_MESSAGE_CHARS = 600  # a status travels in headers, which gRPC limits to 8 KiB


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: RequestError) -> NoReturn:
    failure = failure_message(error)
    metadata = [("chiasm-code", failure.code), ("chiasm-param", failure.param)]
    if failure.upstream:
        metadata.append(("chiasm-upstream", "true"))
    await context.abort(_status_code(error), failure.message, tuple(metadata))


def to_error(role: str, failure: grpc.aio.AioRpcError) -> RequestError:
    """An error that the peer raised keeps its type. Any other means that the peer is lost."""
    metadata = {key: str(value) for key, value in failure.trailing_metadata() or ()}
    if "chiasm-code" not in metadata:
        return peer_lost(role, f"The connection to the {role} was lost ({failure.code().name}).")
    message = Failure(
        status=failure.code().value[0],
        message=failure.details() or "",
        code=metadata["chiasm-code"],
        param=metadata["chiasm-param"],
        upstream="chiasm-upstream" in metadata,
    )
    return read_failure(role, message)


def failure_message(error: RequestError) -> Failure:
    return Failure(
        status=_status_code(error).value[0],
        message=error.message[:MAX_MESSAGE_CHARS],
        code=error.code,
        param=error.param or "",
        upstream=isinstance(error, UpstreamUnavailable),
    )


def read_failure(role: str, failure: Failure) -> RequestError:
    details = (failure.message, failure.param or None, failure.code)
    if failure.upstream:
        return UpstreamUnavailable(*details)
    error = _TYPES_BY_NUMBER.get(failure.status, RequestError)(*details)
    error.peer_role = role
    return error


def peer_lost(role: str, message: str) -> Unavailable:
    error = Unavailable(message)
    error.peer_role = role
    return error


def _status_code(error: RequestError) -> StatusCode:
    return next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
