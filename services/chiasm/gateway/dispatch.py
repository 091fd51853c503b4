"""Takes a request's body to a variant of its model, whether it came by HTTP or in a batch."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from chiasm.gateway.admission import Admission
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.api.routes import WORK_ROUTES, check_route
from chiasm.gateway.fleet.router import Router, conversation_key
from chiasm.gateway.fleet.variant import Variant
from chiasm.gateway.stored_files import StoredFiles
from chiasm.gateway.stored_turn import StoredTurn
from chiasm.runtime.budget import Lease
from chiasm.runtime.errors import InvalidRequest, Unavailable

if TYPE_CHECKING:
    from chiasm.storage.storage import Storage


@dataclass(frozen=True)
class Dispatcher:
    router: Router
    admission: Admission
    storage: "Storage | None"

    async def answer(
        self, route: str, responder: Responder, body: dict[str, Any], place: Lease
    ) -> None:
        """`place` is the request's among those that the gateway has admitted."""
        ctx = responder.ctx
        ctx.files = StoredFiles(self.storage, ctx.tenant.share.name)
        if route == "/v1/responses":
            await self._recall(responder, body)
        variants = await self._variants(responder, body)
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

    async def _recall(self, responder: Responder, body: dict[str, Any]) -> None:
        """Before a variant is chosen, since a stored conversation stays on one."""
        ctx, options = responder.ctx, self.admission.options
        turn = ctx.stored_turn = StoredTurn(self.storage, ctx.tenant, options)
        await turn.recall(body, ctx.held_bytes)
        if turn.is_wanted and not turn.routing_key:
            turn.routing_key = await responder.work_on_body(conversation_key, body)

    async def _variants(self, responder: Responder, body: dict[str, Any]) -> list[Variant]:
        """Those that may serve the body's model, the best first. Writes its name into the body."""
        if not isinstance(asked := body.get("model"), str | None):
            raise InvalidRequest("model: Input should be a valid string.", "model")
        body["model"], variants = self.router.find(asked or "", responder.ctx.tenant)
        if len(variants) == 1:
            return variants
        turn = responder.ctx.stored_turn
        key = (turn and turn.routing_key) or await responder.work_on_body(conversation_key, body)
        return self.router.ranked(body["model"], variants, key)


async def _answer_on(
    variant: Variant, route: str, responder: Responder, body: dict[str, Any]
) -> None:
    responder.ctx.owner = variant.owner
    check_route(route, body["model"], variant.loaded().task)
    with variant.requests:
        await WORK_ROUTES[route](variant.loaded(), responder, body)
