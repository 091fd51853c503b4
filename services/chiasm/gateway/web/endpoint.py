"""What every route that does work goes through: admission, the body, cancellation and errors."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from chiasm.budget import Budget
from chiasm.concurrency import in_background
from chiasm.errors import RequestError
from chiasm.gateway import metrics
from chiasm.gateway.job import Visit
from chiasm.gateway.settings import GatewayOptions
from chiasm.gateway.web.exchange import ClientGone, Exchange
from chiasm.lifecycle import Lifecycle
from chiasm.telemetry import traces

log = logging.getLogger(__name__)

CLIENT_CLOSED = 499  # as proxies count it

Handler: TypeAlias = Callable[[Exchange, dict[str, Any]], Awaitable[None]]


class Admission:
    def __init__(self, options: GatewayOptions) -> None:
        self.options = options
        self.lifecycle = Lifecycle("gateway")
        self.requests = Budget(options.max_requests, "max-requests")
        self.held_bytes = Budget(options.max_held_bytes, "max-held-bytes")


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app, so that the handler decides when the response starts."""

    route: str
    handler: Handler
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, outcome = CLIENT_CLOSED, "cancelled"
        with (
            traces.serving(f"POST {self.route}", Headers(scope=scope)) as span,
            self.admission.held_bytes.take() as held_bytes,
        ):
            visit = Visit(held_bytes)
            exchange = Exchange(scope, receive, send, self.admission.options, visit)
            with suppress(ClientGone):
                await exchange.end(error := await self._serve(exchange))
                status, outcome = (error.http_status, error.code) if error else (200, "ok")
            traces.note_outcome(span, outcome)
        seconds = time.perf_counter() - visit.arrived
        metrics.REQUESTS.labels(self.route, status, outcome).inc()
        metrics.REQUEST_SECONDS.labels(self.route).observe(seconds)
        log.info("%s %s in %.3f s", self.route, outcome, seconds)

    async def _serve(self, exchange: Exchange) -> RequestError | None:
        try:
            with self.admission.lifecycle.working(), self.admission.requests.take(1):
                body = await exchange.read_json()
                async with in_background(exchange.watch_client()):
                    await self.handler(exchange, body)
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
