"""What every route that does work goes through: admission, the body, the model, and errors."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from chiasm.gateway.api.routes import check_route
from chiasm.gateway.context import RequestContext
from chiasm.gateway.fleet.router import Router, conversation_key
from chiasm.gateway.fleet.variant import Variant
from chiasm.gateway.http.access_log import note_request
from chiasm.gateway.http.admission import Admission
from chiasm.gateway.http.headers import INLINE
from chiasm.gateway.http.middleware import tenant_of
from chiasm.gateway.http.responder import ClientGone, HttpResponder
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import InvalidRequest, RequestError, Unavailable
from chiasm.runtime.telemetry import traces

log = logging.getLogger(__name__)

CLIENT_CLOSED = 499  # nginx's status for a client that left; only logged and counted

Handler: TypeAlias = Callable[[Pipeline, HttpResponder, dict[str, Any]], Awaitable[None]]


@dataclass(frozen=True)
class Endpoint:
    """One POST route, as a raw ASGI app, so that the handler decides when the response starts."""

    route: str
    handler: Handler
    router: Router
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, outcome = CLIENT_CLOSED, "cancelled"
        with (
            traces.serving(f"POST {self.route}", Headers(scope=scope)) as span,
            self.admission.held_bytes.take() as held_bytes,
        ):
            ctx = RequestContext(held_bytes, tenant=tenant_of(scope))
            ctx.wants_inline = Headers(scope=scope).get(INLINE, "").lower() in ("true", "1")
            responder = HttpResponder(scope, receive, send, self.admission.options, ctx)
            with suppress(ClientGone):
                error = await self._serve(responder)
                await responder.end(error)
                status, outcome = (error.http_status, error.code) if error else (200, "ok")
            traces.note_outcome(span, outcome)
        note_request(scope, self.route, status, outcome, ctx)

    async def _serve(self, responder: HttpResponder) -> RequestError | None:
        admission, ctx = self.admission, responder.ctx
        try:
            with admission.lifecycle.working(), admission.admit(ctx.tenant) as place:
                body = await responder.read_json()
                variants = await self._variants(responder, body)
                ctx.owner = variants[0].owner
                with (
                    admission.of_model(ctx.tenant, ctx.owner.model, place, ctx.held_bytes)
                    if self.router.has_several
                    else nullcontext()
                ):
                    await self._answer(variants, responder, body)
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

    async def _variants(self, responder: HttpResponder, body: dict[str, Any]) -> list[Variant]:
        """Those that may serve the body's model, the best first. Writes its name into the body."""
        if not isinstance(asked := body.get("model"), str | None):
            raise InvalidRequest("model: Input should be a valid string.", "model")
        body["model"], variants = self.router.find(asked or "", responder.ctx.tenant)
        if len(variants) == 1:
            return variants
        key = await responder.work_on_body(conversation_key, body)
        return self.router.ranked(body["model"], variants, key)

    async def _answer(
        self, variants: list[Variant], responder: HttpResponder, body: dict[str, Any]
    ) -> None:
        """If the best variant loses its pools before the client has seen a token, as when it is
        being removed, the request starts over on the next. It moves only once."""
        async with in_background(responder.watch_client()):
            try:
                await self._answer_on(variants[0], responder, body)
                return
            except Unavailable:
                others = [variant for variant in variants[1:] if variant.is_ready]
                if responder.has_sent_events or not others:
                    raise
            responder.ctx.start_over()
            await self._answer_on(others[0], responder, body)

    async def _answer_on(
        self, variant: Variant, responder: HttpResponder, body: dict[str, Any]
    ) -> None:
        responder.ctx.owner = variant.owner
        check_route(self.route, body["model"], variant.loaded().task)
        with variant.requests:
            await self.handler(variant.loaded(), responder, body)
