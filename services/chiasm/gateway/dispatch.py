"""Takes a request's body to a variant of its model, whether it came by HTTP or in a batch."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from chiasm.gateway.admission import Admission
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.api.routes import WORK_ROUTES, check_route
from chiasm.gateway.fleet.router import Router, conversation_key
from chiasm.gateway.fleet.variant import Variant
from chiasm.runtime.budget import Lease
from chiasm.runtime.errors import InvalidRequest, Unavailable


@dataclass(frozen=True)
class Dispatcher:
    router: Router
    admission: Admission

    async def answer(
        self, route: str, responder: Responder, body: dict[str, Any], place: Lease
    ) -> None:
        """`place` is the request's among those that the gateway has admitted."""
        ctx, variants = responder.ctx, await self._variants(responder, body)
        ctx.owner = variants[0].owner
        with (
            self.admission.of_model(ctx.owner.model, place, ctx.held_bytes)
            if self.router.has_several
            else nullcontext()
        ):
            try:
                await _answer_on(variants[0], route, responder, body)
                return
            except Unavailable:
                # Its pools are lost, as when it is being removed. A request moves only once.
                others = [variant for variant in variants[1:] if variant.is_ready]
                if responder.has_sent_events or not others:
                    raise
            ctx.start_over()
            await _answer_on(others[0], route, responder, body)

    async def _variants(self, responder: Responder, body: dict[str, Any]) -> list[Variant]:
        """Those that may serve the body's model, the best first. Writes its name into the body."""
        if not isinstance(asked := body.get("model"), str | None):
            raise InvalidRequest("model: Input should be a valid string.", "model")
        body["model"], variants = self.router.find(asked or "", responder.ctx.tenant)
        if len(variants) == 1:
            return variants
        key = await responder.work_on_body(conversation_key, body)
        return self.router.ranked(body["model"], variants, key)


async def _answer_on(
    variant: Variant, route: str, responder: Responder, body: dict[str, Any]
) -> None:
    responder.ctx.owner = variant.owner
    check_route(route, body["model"], variant.loaded().task)
    with variant.requests:
        await WORK_ROUTES[route](variant.loaded(), responder, body)
