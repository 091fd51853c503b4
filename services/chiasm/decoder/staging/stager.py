"""Stages the units that the engine claims: from the cache, or else from the request's gateway.

The sources are tried in this order, so a request succeeds even without Redis. First, a copy that is
staged already. Then Redis. Then the gateway is told that the unit is "wanted", and Redis is read
again once it answers "ready". Last, the unit is "missing", and the gateway sends it inline.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from prometheus_client import Counter

from chiasm.decoder.staging.area import Slot, StagingArea
from chiasm.decoder.staging.engine_link import ENCODED, ENCODING
from chiasm.decoder.staging.gateway_stream import GatewayStream
from chiasm.decoder.staging.spans import PromptUnit
from chiasm.runtime.concurrency import first_of, in_background

SPANS = Counter(
    "chiasm_decoder_units",
    "Units staged for the engine, by origin: cache, inline, or repaired after an eviction.",
    ["origin"],
)
for _origin in ("cache", "inline", "repaired"):
    SPANS.labels(_origin)

# A call's units are read in prompt order, so that the first is not slowed by a hundred others.
MAX_READS_PER_CALL = 2


class RequestUnits:
    """One call's units, and the ways to fill their slots."""

    def __init__(
        self, units: Sequence[PromptUnit], gateway: GatewayStream, area: StagingArea
    ) -> None:
        self.id = uuid.uuid4().hex
        self.by_name = {unit.name: unit for unit in units}
        self._gateway = gateway
        self._area = area
        self._encoded: set[bytes] = set()  # the keys that the gateway has reported ready
        self._reads = asyncio.Semaphore(MAX_READS_PER_CALL)
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._ended = asyncio.Event()

    async def fill(self, unit: PromptUnit, slot: Slot, announce: Callable[[str], None]) -> None:
        """Fills the slot, or leaves it empty if the call ends first. A failure ends only this call;
        other calls that share the slot make their own attempts."""
        try:
            await first_of(
                self._fetch(unit, slot, announce), slot.filled.wait(), self._ended.wait()
            )
        except Exception as error:
            if not self._failure.done():
                self._failure.set_result(error)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Raises inside the `with` block as soon as one of the units cannot be fetched."""

        async def raise_failure() -> None:
            raise await asyncio.shield(self._failure)

        try:
            async with in_background(raise_failure()):
                yield
        finally:
            self._ended.set()

    async def _fetch(self, unit: PromptUnit, slot: Slot, announce: Callable[[str], None]) -> None:
        await self._read(unit, slot, "cache")
        if slot.tensor:
            return
        evicted = not (unit.encoding or unit.inline)
        # A request that waits may lose its claims to others, and then starts here again. If it
        # waited again for a unit that Redis has lost since, it would never get to the inline copy.
        if unit.key not in self._encoded:
            announce(ENCODING)
            await self._gateway.wait_until_ready(unit, partial(self._note_encoded, unit, announce))
            await self._read(unit, slot, "repaired" if evicted else "cache")
        async with slot.receiving:
            if not slot.tensor:
                await self._gateway.receive(unit, slot)
                SPANS.labels("repaired" if evicted else "inline").inc()

    def _note_encoded(self, unit: PromptUnit, announce: Callable[[str], None]) -> None:
        self._encoded.add(unit.key)
        announce(ENCODED)

    async def _read(self, unit: PromptUnit, slot: Slot, origin: str) -> None:
        if unit.inline:
            return
        async with self._reads, slot.reading:
            if not slot.tensor and await self._area.fill_from_cache(unit, slot):
                SPANS.labels(origin).inc()


class Stager:
    def __init__(self, area: StagingArea) -> None:
        self.area = area
        self._calls: dict[str, RequestUnits] = {}

    @asynccontextmanager
    async def offering(self, call: RequestUnits) -> AsyncIterator[None]:
        """Lets the engine claim the call's units."""
        self._calls[call.id] = call
        try:
            async with call.watched():
                yield
        finally:
            del self._calls[call.id]

    async def serve_claim(
        self, request_id: str, name: str, announce: Callable[[str], None]
    ) -> None:
        """Stages a unit, and keeps it until this is cancelled, even if its call ends: a worker
        that failed to load an announced unit would kill the engine."""
        call = self._calls.get(request_id.partition("-")[0])  # an id is CALL-CHOICE
        if call is None:  # the call has ended, and the engine's request is being aborted
            return
        unit = call.by_name[name]
        with self.area.hold(unit) as slot:
            if not slot.tensor:
                await call.fill(unit, slot, announce)
            if slot.tensor:
                announce(slot.tensor.path)
                await asyncio.Future()  # hold the slot until the claim is released
