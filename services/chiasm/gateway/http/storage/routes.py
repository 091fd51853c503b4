"""What the storage routes share: admission, metrics, and the reading of a query."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chiasm.gateway.access_log import note_request
from chiasm.gateway.admission import Admission
from chiasm.gateway.context import RequestContext
from chiasm.gateway.dispatch import Dispatcher
from chiasm.gateway.http.endpoint import CLIENT_CLOSED
from chiasm.gateway.http.middleware import tenant_of
from chiasm.gateway.http.responder import ClientGone, HttpResponder, error_response
from chiasm.runtime.errors import InvalidRequest, RequestError
from chiasm.storage.rows import Account, Page
from chiasm.storage.storage import Storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    request: Request
    responder: HttpResponder
    account: Account
    storage: Storage
    dispatcher: Dispatcher

    @property
    def admission(self) -> Admission:
        return self.dispatcher.admission

    def model_names(self) -> list[str]:
        return self.dispatcher.router.names(self.responder.ctx.tenant)

    def page(self, usual_limit: int, max_limit: int, after: str = "after") -> Page:
        query = self.request.query_params
        limit, order = query.get("limit", str(usual_limit)), query.get("order", "desc")
        if not (limit.isascii() and limit.isdecimal() and 1 <= int(limit[:9]) <= max_limit):
            raise InvalidRequest(f"limit must be from 1 to {max_limit}.", "limit")
        if order not in ("asc", "desc"):
            raise InvalidRequest("order must be asc or desc.", "order")
        return Page(int(limit), query.get(after, ""), order == "asc")


Handler: TypeAlias = Callable[[Call], Awaitable[Response]]


def listing(page: Page, items: list[dict[str, Any]]) -> dict[str, Any]:
    data = items[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(items) > page.limit}
    return {"object": "list", "data": data, **ends}


@dataclass(frozen=True)
class StorageEndpoint:
    route: str
    handlers: dict[str, Handler]  # by method
    storage: Storage
    dispatcher: Dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admission, tenant = self.dispatcher.admission, tenant_of(scope)
        status, outcome, has_begun = 200, "ok", False
        with admission.held_bytes.take() as held_bytes:
            ctx = RequestContext(held_bytes, tenant=tenant)
            responder = HttpResponder(scope, receive, send, admission.options, ctx)
            account = Account(tenant.share.name, tenant.quota(admission.options))
            call = Call(Request(scope, receive), responder, account, self.storage, self.dispatcher)
            try:
                # While storage hangs, these must not fill the places of other requests.
                with admission.lifecycle.working(), admission.storage_requests.take(1):
                    await self.storage.wait_until_open()
                    response = await self.handlers[scope["method"].replace("HEAD", "GET")](call)
                    has_begun = True
                    await response(scope, receive, responder.send_in_time)
            except (ClientGone, ClientDisconnect):
                status, outcome = CLIENT_CLOSED, "cancelled"
            except Exception as failure:
                error = RequestError("The gateway failed; see its log.")
                if isinstance(failure, RequestError):
                    error = failure.detached()
                else:
                    log.exception("a request failed")
                status, outcome = error.http_status, error.code
                if not has_begun:  # or else the body ends short of its length
                    await error_response(error, scope)(scope, receive, send)
        note_request(scope, self.route, status, outcome, ctx)
