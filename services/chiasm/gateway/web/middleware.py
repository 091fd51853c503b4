"""Plain ASGI middleware, which unlike Starlette's base class lets disconnects through."""

import re
import uuid
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", chosen.encode())]
            await send(message)

        await self.app(scope, receive, send_with_id)
