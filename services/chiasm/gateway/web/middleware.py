"""Plain ASGI middleware, which unlike Starlette's base class lets disconnects through."""

import hmac
import re
import uuid
from collections.abc import Awaitable, Container, Iterable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chiasm.cache.keys import digest
from chiasm.errors import Unauthorized
from chiasm.gateway.web.exchange import error_response
from chiasm.telemetry.logs import request_id

USABLE_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


@dataclass
class RequestIds:
    """Gives each request an id, the client's own if it is usable, and sends it back."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        chosen = given if USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        request_id.set(chosen)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", chosen.encode())]
            return send(message)

        await self.app(scope, receive, send_with_id)


class ApiKeys:
    """Guards every path but the open ones, so a new route is closed until it is listed."""

    def __init__(self, app: ASGIApp, keys: Iterable[str], open_paths: Container[str]) -> None:
        self._app = app
        self._digests = [digest(key) for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in self._open_paths and not self._accepts(Headers(scope=scope)):
            app = error_response(Unauthorized("Send a valid key as 'Authorization: Bearer KEY'."))
        await app(scope, receive, send)

    def _accepts(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = digest(key.strip().encode("latin-1"))
        # Digests of one length, and no early exit, so the time taken says nothing of the keys.
        matches = [hmac.compare_digest(given, known) for known in self._digests]
        return scheme.lower() == "bearer" and any(matches)
