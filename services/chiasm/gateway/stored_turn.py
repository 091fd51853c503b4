"""One request to /v1/responses, as a turn of a stored conversation."""

import asyncio
import json
import logging
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from chiasm.gateway.settings import GatewayOptions
from chiasm.gateway.stored_files import NO_STORAGE
from chiasm.gateway.stored_items import Item, as_stored, reference_in, response_of
from chiasm.gateway.tenants import Tenant
from chiasm.runtime.budget import Lease
from chiasm.runtime.concurrency import in_thread_if_large
from chiasm.runtime.errors import InvalidRequest, RequestError
from chiasm.runtime.settings import MIB

if TYPE_CHECKING:  # a gateway without storage spares these imports
    from chiasm.storage.responses import Attachments, Response
    from chiasm.storage.storage import Storage

log = logging.getLogger(__name__)

MAX_REFERENCES = 10_000
# How long an answer waits to be stored: this, and a second more for each of these bytes.
STORE_TIMEOUT_S, BYTES_PER_S = 5, 10 * MIB
# Agents repeat these at every turn. If they are long, they are stored as a file, and so only once.
REPEATED, MAX_REPEATED_CHARS = ("instructions", "tools", "text"), 2048
NOT_STORED = "It may have expired, or storage may have been full or down. Was `store` true for it?"


class StoredTurn:
    def __init__(self, storage: "Storage | None", tenant: Tenant, options: GatewayOptions) -> None:
        self._storage, self._tenant, self._options = storage, tenant, options
        self._parent: Response | None = None
        self._referred: dict[str, Item] = {}
        self.is_wanted = False  # whether its response is to be stored
        self.earlier: list[Item] = []  # the input and output of the responses before it
        self.routing_key = b""  # that of the conversation's first turn

    async def recall(self, body: dict[str, Any], held: Lease) -> None:
        """Loads what the request refers to. Its fields have not been validated yet."""
        store, items = body.get("store"), body.get("input")
        is_wanted = self._options.store_by_default if store is None else store is True
        self.is_wanted = is_wanted and bool(self._storage)
        tenant = self._tenant.share.name
        if (previous := body.get("previous_response_id")) and isinstance(previous, str):
            code, param = "previous_response_not_found", "previous_response_id"
            storage = await self._opened(param, code)
            if not (parent := await storage.responses.find(tenant, previous)):
                raise self._missing(f"response {previous[:100]!r}", param, code)
            held.grow(parent.chain_bytes)
            self.earlier = await items_in(await storage.responses.chain(parent))
            self._parent, self.routing_key = parent, bytes.fromhex(parent.routing_key)
        references = map(reference_in, items if isinstance(items, list) else ())
        if wanted := {item: n for n, item in enumerate(references) if item is not None}:
            if len(wanted) > MAX_REFERENCES:
                raise InvalidRequest(f"input has over {MAX_REFERENCES:,} references.", "input")
            storage = await self._opened("input", "item_not_found")
            texts = await storage.responses.items(tenant, set(map(response_of, wanted)), held.grow)
            self._referred = {it["id"]: it for it in await items_in(texts) if it["id"] in wanted}
            for item in wanted.keys() - self._referred.keys():
                raise self._missing(
                    f"item {item[:100]!r}", f"input[{wanted[item]}]", "item_not_found"
                )

    def resolved(self, item: Item) -> Item:
        reference = reference_in(item)
        return item if reference is None else self._referred[reference]

    async def keep(self, items: Sequence[Item], response: dict[str, Any]) -> bool:
        """Stores the response to these items if that is wanted. Returns whether it is stored."""
        if not (self.is_wanted and self._storage) or self._storage.is_down:
            return False
        quota = self._tenant.quota(self._options)
        try:
            row, attachments = await asyncio.to_thread(self._row, items, response)
            async with asyncio.timeout(STORE_TIMEOUT_S + attachments.num_bytes / BYTES_PER_S):
                await self._storage.wait_until_open()
                await self._storage.responses.add(row, attachments, quota)
        except (RequestError, TimeoutError) as error:
            log.warning("a response was not stored: %s", str(error) or "storage is too slow")
            return False
        return True

    def _row(
        self, items: Sequence[Item], response: dict[str, Any]
    ) -> tuple["Response", "Attachments"]:
        from chiasm.storage.responses import Attachments, Response

        attachments, fields = Attachments(), dict(response)
        stored = [as_stored(it, response["id"], n, attachments.hold) for n, it in enumerate(items)]
        if (
            len(repeated := json.dumps({name: fields[name] for name in REPEATED}))
            > MAX_REPEATED_CHARS
        ):
            fields |= dict.fromkeys(REPEATED) | {"repeated": attachments.hold(repeated.encode())}
        row = Response(
            id=response["id"],
            tenant=self._tenant.share.name,
            parent_id=self._parent.id if self._parent else None,
            expires_at=int(time.time() + self._options.response_days * 24 * 3600),
            routing_key=self.routing_key.hex(),
            input=json.dumps(stored),
            output=json.dumps(fields.pop("output")),
            fields=json.dumps(fields),
        )
        return row, attachments

    async def _opened(self, param: str, code: str) -> "Storage":
        if not self._storage:
            problem = f"{NO_STORAGE} Or send the whole conversation each time, and store: false."
            raise InvalidRequest(problem, code=code).at(param)
        await self._storage.wait_until_open()
        return self._storage

    def _missing(self, what: str, param: str, code: str) -> RequestError:
        advice = NOT_STORED
        if not self._options.store_by_default:
            advice = (
                "This server stores a response only if its request has store: true. Its operator "
                "can change that with --store-by-default."
            )
        return InvalidRequest(f"There is no stored {what}. {advice}", code=code).at(param)


async def items_in(texts: Sequence[str]) -> list[Item]:
    """The items of some JSON lists, in one list."""

    def parse(lists: Iterable[str]) -> list[Item]:
        return [item for text in lists for item in json.loads(text)]

    return await in_thread_if_large(sum(map(len, texts)), parse, texts)
