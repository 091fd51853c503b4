"""The interface through which a route answers its client. `HttpResponder` implements it."""

import json
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

from chiasm.gateway.context import RequestContext
from chiasm.runtime.errors import RequestError

T = TypeVar("T")
LARGE_BODY_BYTES = 16 * 1024  # a larger body is parsed in a thread
LARGE_REPLY_VALUES = 2600  # a reply with more JSON values is built in a thread
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


class Responder(Protocol):
    ctx: RequestContext
    has_sent_events: bool
    # Set by a route whose streams report a failure in events of their own.
    error_events: Callable[[RequestError], list[dict[str, Any]]] | None

    async def work_on_body(self, work: Callable[..., T], *args: object) -> T:
        """Runs work whose cost grows with the request's body."""

    async def send_built(self, build: Callable[[], object], num_values: int) -> None:
        """Builds a whole reply of about this many values, and sends it."""

    async def send_event(self, value: object, name: str | None = None) -> None:
        """Sends the next event of a streamed reply."""

    def keeping_alive(self) -> AbstractAsyncContextManager[None]:
        """Sends keep-alives during the block, so that proxies do not close a quiet stream."""


def error_body(error: RequestError) -> dict[str, Any]:
    usual = "server_error" if error.http_status >= 500 else "invalid_request_error"
    kind = ERROR_TYPES.get(error.http_status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
