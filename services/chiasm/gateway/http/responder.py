"""One HTTP request and its answer, which is JSON or an event stream."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from chiasm.gateway.api.anthropic import replies as anthropic
from chiasm.gateway.api.body import parse_body
from chiasm.gateway.api.responder import LARGE_BODY_BYTES, LARGE_REPLY_VALUES, error_body, to_json
from chiasm.gateway.context import RequestContext
from chiasm.gateway.http.headers import reported_headers
from chiasm.gateway.settings import GatewayOptions
from chiasm.runtime.concurrency import in_background, in_thread_if
from chiasm.runtime.errors import InvalidRequest, RequestError, TooLarge

T = TypeVar("T")
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# These characters are escaped, since some clients split a stream at every Unicode line break.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


class ClientGone(Exception):
    """The client left, or stopped reading."""


def error_headers(error: RequestError) -> dict[str, str]:
    if error.http_status in (429, 503):
        return {"retry-after": "1"}
    return {"www-authenticate": "Bearer"} if error.http_status == 401 else {}


def is_anthropics(scope: Scope) -> bool:
    """Whether the request is for Anthropic's API. Where both have a route, a header decides."""
    path: str = scope["path"]
    return path.startswith("/v1/messages") or (
        path.startswith(("/v1/models", "/v1/files")) and "anthropic-version" in Headers(scope=scope)
    )


def error_format(scope: Scope | None) -> Callable[[RequestError], dict[str, Any]]:
    return anthropic.error_body if scope and is_anthropics(scope) else error_body


def error_response(error: RequestError, scope: Scope | None = None) -> JSONResponse:
    return JSONResponse(error_format(scope)(error), error.http_status, error_headers(error))


class HttpResponder:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        options: GatewayOptions,
        ctx: RequestContext,
    ) -> None:
        self.headers = Headers(scope=scope)
        self.ctx = ctx
        self._error_body = error_format(scope)
        self.error_events: Callable[[RequestError], list[dict[str, Any]]] | None = None
        self._receive = receive
        self._send = send
        self._options = options
        self.has_sent_events = self._streaming = self._headers_were_early = False
        self._last_sent = time.monotonic()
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
                    self.ctx.held_bytes.grow(len(message["body"]))
                    body += message["body"]
                    if not message.get("more_body"):
                        break
        except TimeoutError:
            raise InvalidRequest(f"The body took over {options.client_timeout:g} s.") from None
        return await self.work_on_body(parse_body, body, options.max_json_depth)

    async def work_on_body(self, work: Callable[..., T], *args: object) -> T:
        """Runs work whose cost grows with the body, in a thread if the body is large."""
        return await in_thread_if(self.ctx.held_bytes.amount > LARGE_BODY_BYTES, work, *args)

    async def watch_client(self) -> None:
        """Raises ClientGone when the client has left or stopped reading. It polls, since a timeout
        around every send would take a tenth of the gateway's CPU time."""
        timeout_s = self._options.client_timeout
        while time.monotonic() - (self._sending_since or math.inf) < timeout_s:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s / 4):
                    if (await self._receive())["type"] == "http.disconnect":
                        break
        raise ClientGone

    async def send_built(self, build: Callable[[], object], num_values: int) -> None:
        """Builds a JSON reply, in a thread if it is large, and sends it."""
        is_large = num_values > LARGE_REPLY_VALUES
        body = await in_thread_if(is_large, lambda: to_json(build()).encode())
        await self._send_whole(body, 200, {})

    async def send_event(self, value: object, name: str | None = None) -> None:
        """Sends a server-sent event. The status line waits for the first event or keep-alive, so
        that an earlier failure gets its real status."""
        self.has_sent_events = True
        data = value if isinstance(value, str) else to_json(value)
        if not data.isascii():
            data = data.translate(_LINE_BREAKS)
        event = f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"
        # A keep-alive sent the headers before their values were known, so send those as comments.
        if self._headers_were_early:
            self._headers_were_early = False
            late = reported_headers(self.ctx)
            event = "".join(f": {key}: {text}\n" for key, text in late.items()) + event
        await self._send_to_stream(event)

    def keeping_alive(self) -> AbstractAsyncContextManager[None]:
        if not self._options.sse_keep_alive_interval:
            return nullcontext()
        return in_background(self._keep_alive(self._options.sse_keep_alive_interval))

    async def _keep_alive(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(self._last_sent + interval_s - time.monotonic())
            if self._sending_since:  # a send is blocked, so a keep-alive would not help
                await asyncio.sleep(interval_s)
            elif time.monotonic() - self._last_sent >= interval_s:
                if not self._streaming:
                    self._headers_were_early = True
                await self._send_to_stream(": keep-alive\n\n")

    async def _send_to_stream(self, text: str) -> None:
        if not self._streaming:
            self._streaming = True
            await self._start(200, STREAM_HEADERS)
        await self._send_body(text.encode())

    async def _send_error(self, error: RequestError) -> None:
        # Codex gives up on a 429, and knows a full context only from a stream's events.
        is_codex = self.headers.get("originator", "").lower().startswith("codex")
        wants_events = is_codex and self.error_events and error.code == "context_length_exceeded"
        if self._streaming or wants_events:
            for event in (
                self.error_events(error) if self.error_events else [self._error_body(error)]
            ):
                await self.send_event(event, event.get("type"))
        else:
            body = to_json(self._error_body(error)).encode()
            status = 503 if is_codex and error.http_status == 429 else error.http_status
            await self._send_whole(body, status, error_headers(error))

    async def end(self, error: RequestError | None) -> None:
        try:
            async with asyncio.timeout(self._options.client_timeout):
                if error:
                    await self._send_error(error)
                await self._send_body(b"", more=False)
        except TimeoutError:
            raise ClientGone from None

    async def send_in_time(self, message: Message) -> None:
        """For a response that is not sent through this class."""
        try:
            async with asyncio.timeout(self._options.client_timeout):
                await self._send(message)
        except TimeoutError:
            raise ClientGone from None

    async def _send_whole(self, body: bytes, status: int, headers: dict[str, str]) -> None:
        headers |= {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, headers)
        await self._send_body(body)

    async def _send_body(self, body: bytes, *, more: bool = True) -> None:
        self._sending_since = self._last_sent = time.monotonic()
        # This waits while the socket's buffer is full, which holds the decoder's stream back.
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        self._sending_since = None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (most := min(self._options.max_body_bytes, self._options.max_held_bytes)):
            flag = "body" if most == self._options.max_body_bytes else "held"
            raise TooLarge(f"The body is over the limit of {most:,} bytes (--max-{flag}-bytes).")

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        headers = headers | reported_headers(self.ctx)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
