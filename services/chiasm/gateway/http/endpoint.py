"""What every route that does work goes through: admission, the body, the model, and errors."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from chiasm.gateway.access_log import note_request
from chiasm.gateway.context import RequestContext
from chiasm.gateway.dispatch import Dispatcher
from chiasm.gateway.http.headers import INLINE
from chiasm.gateway.http.middleware import tenant_of
from chiasm.gateway.http.responder import ClientGone, HttpResponder
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import RequestError
from chiasm.runtime.telemetry import traces

log = logging.getLogger(__name__)

CLIENT_CLOSED = 499  # nginx's status for a client that left; only logged and counted


@dataclass(frozen=True)
class Endpoint:
    """One POST route, as a raw ASGI app, so that the handler decides when the response starts."""

    route: str
    dispatcher: Dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, outcome = CLIENT_CLOSED, "cancelled"
        with (
            traces.serving(f"POST {self.route}", Headers(scope=scope)) as span,
            self.dispatcher.admission.held_bytes.take() as held_bytes,
        ):
            ctx = RequestContext(held_bytes, tenant=tenant_of(scope))
            ctx.wants_inline = Headers(scope=scope).get(INLINE, "").lower() in ("true", "1")
            responder = HttpResponder(scope, receive, send, self.dispatcher.admission.options, ctx)
            with suppress(ClientGone):
                error = await self._serve(responder)
                await responder.end(error)
                status, outcome = (error.http_status, error.code) if error else (200, "ok")
            traces.note_outcome(span, outcome)
        note_request(scope, self.route, status, outcome, ctx)

    async def _serve(self, responder: HttpResponder) -> RequestError | None:
        admission, ctx = self.dispatcher.admission, responder.ctx
        try:
            with admission.lifecycle.working(), admission.admit(ctx.tenant) as place:
                body = await responder.read_json()
                async with in_background(responder.watch_client()):
                    await self.dispatcher.answer(self.route, responder, body, place)
        except RequestError as error:
            if error.http_status >= 500:
                log.warning("%s", error)
            return error.detached()
        except ClientGone:
            raise
        except Exception:
            log.exception("a request failed")
            return RequestError("The gateway failed; see its log.")
        return None
