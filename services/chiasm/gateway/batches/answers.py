"""Answers one line of a batch, by the way that a live request takes."""

import asyncio
import json
import logging
import random
import uuid
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

from chiasm.gateway.access_log import note_request
from chiasm.gateway.api.anthropic import replies as anthropic
from chiasm.gateway.api.body import parse_body
from chiasm.gateway.api.responder import LARGE_BODY_BYTES, LARGE_REPLY_VALUES, error_body
from chiasm.gateway.batches.lines import Line, as_text
from chiasm.gateway.context import RequestContext
from chiasm.gateway.dispatch import Dispatcher
from chiasm.gateway.tenants import Tenant
from chiasm.runtime.concurrency import in_thread_if, in_thread_if_large
from chiasm.runtime.errors import (
    NotFound,
    Overloaded,
    RequestError,
    StorageUnavailable,
    TooLarge,
    Unavailable,
)
from chiasm.runtime.telemetry.logs import request_id
from chiasm.runtime.tenancy import current_tenant

log = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 5
# How often a line may lose a model that was ready. One that crashes its peers must end.
MAX_LOSSES = 3
ROUTE = "batch"  # in metrics and logs


class _Collector:
    """A `Responder` that keeps the reply."""

    has_sent_events = False

    def __init__(self, ctx: RequestContext) -> None:
        self.ctx = ctx
        self.error_events: Callable[[RequestError], list[dict[str, Any]]] | None = None
        self.reply: object = None

    async def work_on_body(self, work: Callable[..., T], *args: object) -> T:
        return await in_thread_if(self.ctx.held_bytes.amount > LARGE_BODY_BYTES, work, *args)

    async def send_built(self, build: Callable[[], object], num_values: int) -> None:
        self.reply = await in_thread_if(num_values > LARGE_REPLY_VALUES, build)

    async def send_event(self, value: object, name: str | None = None) -> None:
        raise RequestError("A batch does not stream.")

    def keeping_alive(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()


class Answers:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def answer(self, line: Line, tenant: Tenant, model: str) -> tuple[bool, bytes]:
        """Whether it succeeded, and its line of output. Waits out refusals and outages."""
        current_tenant.set(tenant.share.for_batches())
        request_id.set(uuid.uuid4().hex)
        body = json.dumps(line.body | {"model": model}).encode()
        pause_s, num_losses, status = FIRST_PAUSE_S, 0, 200
        while True:
            was_ready = self._is_ready(model, tenant)
            try:
                reply = await self._ask(line.route, body, tenant)
                break
            except RequestError as error:
                is_loss = isinstance(error, Unavailable) and not isinstance(
                    error, StorageUnavailable
                )
                num_losses += is_loss and was_ready
                if not isinstance(error, Overloaded | Unavailable) or num_losses >= MAX_LOSSES:
                    form = anthropic.error_body if line.route == "/v1/messages" else error_body
                    status, reply = error.http_status, form(error)
                    break
            await asyncio.sleep(pause_s * random.uniform(0.5, 1.5))
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
        result = line.result(status, request_id.get(), reply)
        return status == 200, await in_thread_if_large(len(body), as_text, result)

    def _is_ready(self, model: str, tenant: Tenant) -> bool:
        try:
            return any(v.is_ready for v in self._dispatcher.router.find(model, tenant)[1])
        except (NotFound, Unavailable):
            return False

    async def _ask(self, route: str, raw: bytes, tenant: Tenant) -> object:
        admission = self._dispatcher.admission
        if len(raw) > (most := admission.options.max_body_bytes):
            raise TooLarge(f"The body is over the limit of {most:,} bytes (--max-body-bytes).")
        with admission.held_bytes.take(len(raw)) as held, admission.requests.take(1) as place:
            ctx = RequestContext(held, tenant=tenant, is_batch=True)
            collector = _Collector(ctx)
            try:
                depth = admission.options.max_json_depth
                body = await collector.work_on_body(parse_body, raw, depth)
                await self._dispatcher.answer(route, collector, body, place)
            except (Overloaded, Unavailable):
                raise
            except RequestError as error:
                note_request({}, ROUTE, error.http_status, error.code, ctx)
                raise
            except Exception:
                log.exception("a batch's line failed")
                raise RequestError("The gateway failed; see its log.") from None
        note_request({}, ROUTE, 200, "ok", ctx)
        return collector.reply
