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
from chiasm.gateway.web.exchange import error_response, is_anthropics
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

        names = [b"x-request-id", *[b"request-id"] * is_anthropics(scope)]

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *((n, chosen.encode()) for n in names)]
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
            advice = "Send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            app = error_response(Unauthorized(advice), scope)
        await app(scope, receive, send)

    def _accepts(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [*[key] * (scheme.lower() == "bearer"), *headers.getlist("x-api-key")[:1]]
        given = [digest(key.strip().encode("latin-1")) for key in keys]
        # Digests of one length, and no early exit, so the time taken says nothing of the keys.
        matches = [hmac.compare_digest(one, known) for one in given for known in self._digests]
        return any(matches)
