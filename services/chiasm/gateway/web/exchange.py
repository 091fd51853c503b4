"""One HTTP request and its answer, which is JSON or an event stream."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from chiasm.concurrency import off_loop
from chiasm.errors import InvalidRequest, RequestError, TooLarge
from chiasm.gateway.api.client import error_body, to_json
from chiasm.gateway.job import Visit
from chiasm.gateway.settings import GatewayOptions
from chiasm.gateway.web.body import parse_body

T = TypeVar("T")
PARSING_COST = 16  # a byte of a body takes about as long as hashing this many
VALUE_COST = 100  # and a value in a reply this many
# Some clients split a stream into lines wherever Unicode allows it.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


class ClientGone(Exception):
    """The client left, or stopped reading."""


def error_headers(error: RequestError) -> dict[str, str]:
    if error.http_status in (429, 503):
        return {"retry-after": "1"}
    return {"www-authenticate": "Bearer"} if error.http_status == 401 else {}


def error_response(error: RequestError) -> JSONResponse:
    return JSONResponse(error_body(error), error.http_status, error_headers(error))


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, options: GatewayOptions, visit: Visit
    ) -> None:
        self.headers = Headers(scope=scope)
        self.visit = visit
        # A route whose streams report errors in another form replaces this.
        self.error_event: Callable[[RequestError], dict[str, Any]] = error_body
        self._receive = receive
        self._send = send
        self._options = options
        self._streaming = False
        self._sending_since: float | None = None

    async def read_json(self) -> dict[str, Any]:
        options = self._options
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise InvalidRequest(f"Send the body uncompressed, not as {encoding[:20]}.")
        self._check_size(int(self.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(options.client_timeout):
                while True:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientGone
                    self._check_size(len(body) + len(message["body"]))
                    self.visit.held_bytes.grow(len(message["body"]))
                    body += message["body"]
                    if not message.get("more_body"):
                        break
        except TimeoutError:
            raise InvalidRequest(f"The body took over {options.client_timeout:g} s.") from None
        return await self.work_on_body(parse_body, body, options.max_json_depth)

    async def work_on_body(self, work: Callable[..., T], *args: object) -> T:
        """Runs work whose cost grows with the body, in a thread if the body is large."""
        return await off_loop(self.visit.held_bytes.amount * PARSING_COST, work, *args)

    async def watch_client(self) -> None:
        """Raises when the client has left or stopped reading. A timer for each event would cost
        a tenth of the gateway's time."""
        patience_s = self._options.client_timeout
        while time.monotonic() - (self._sending_since or math.inf) < patience_s:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s / 4):
                    if (await self._receive())["type"] == "http.disconnect":
                        break
        raise ClientGone

    async def send_built(self, build: Callable[[], object], num_values: int) -> None:
        """Builds a JSON reply, in a thread if it is large, and sends it."""
        body = await off_loop(num_values * VALUE_COST, lambda: to_json(build()).encode())
        await self._send_whole(body, 200, {})

    async def send_event(self, value: object, name: str | None = None) -> None:
        """The status line goes with the first event, so an earlier failure gets its real status."""
        data = value if isinstance(value, str) else to_json(value)
        if not data.isascii():
            data = data.translate(_LINE_BREAKS)
        event = f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"
        if not self._streaming:
            self._streaming = True
            headers = {"content-type": "text/event-stream; charset=utf-8"}
            await self._start(
                200, headers | {"cache-control": "no-cache", "x-accel-buffering": "no"}
            )
        await self._send_body(event.encode())

    async def _send_error(self, error: RequestError) -> None:
        if self._streaming:
            event = self.error_event(error)
            await self.send_event(event, event.get("type"))
        else:
            body = to_json(error_body(error)).encode()
            await self._send_whole(body, error.http_status, error_headers(error))

    async def end(self, error: RequestError | None) -> None:
        try:
            async with asyncio.timeout(self._options.client_timeout):
                if error:
                    await self._send_error(error)
                await self._send_body(b"", more=False)
        except TimeoutError:
            raise ClientGone from None

    async def _send_whole(self, body: bytes, status: int, headers: dict[str, str]) -> None:
        headers |= {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, headers)
        await self._send_body(body)

    async def _send_body(self, body: bytes, *, more: bool = True) -> None:
        self._sending_since = time.monotonic()
        # This waits while the socket's buffer is full, which holds the decoder's stream back.
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        self._sending_since = None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._options.max_body_bytes:
            raise TooLarge(f"The body is over the limit of {self._options.max_body_bytes:,} bytes.")

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        visit = self.visit
        timings = [f"{stage};dur={s * 1000:.1f}" for stage, s in visit.stage_seconds.items()]
        if visit.num_cached_units or visit.num_encoded_units:
            timings.append(f"cached-units;desc={visit.num_cached_units}")
            timings.append(f"encoded-units;desc={visit.num_encoded_units}")
        if timings:
            headers["server-timing"] = ", ".join(timings)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
