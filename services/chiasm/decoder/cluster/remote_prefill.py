"""A decoder's side of disaggregated prefill: a long prompt's KV blocks come from a prefiller."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeAlias

from chiasm.decoder.staging.engine_link import MAX_UNCACHED
from chiasm.decoder.staging.gateway_stream import GatewayStream
from chiasm.runtime.concurrency import first_of
from chiasm.wire.v1 import decoder_pb2 as pb

log = logging.getLogger(__name__)

Outputs: TypeAlias = AsyncGenerator[pb.Tokens, None]
# Gives the engine the request, with these extra arguments.
Submit: TypeAlias = Callable[[dict[str, Any]], Outputs]


class RemotePrefill:
    def __init__(self) -> None:
        self._offers: dict[str, asyncio.Event] = {}  # by call

    def note_declined(self, request_id: str) -> None:
        """Called when the engine declines a request because its prefix cache has too little of
        it."""
        if declined := self._offers.get(request_id.partition("-")[0]):
            declined.set()

    async def outputs(
        self, submit: Submit, call_id: str, gateway: GatewayStream, max_uncached: int
    ) -> Outputs:
        """Streams the tokens of the first attempt that gives any: with what the prefix cache holds,
        then with a prefiller's blocks, and last with the whole prompt computed here."""
        declined = self._offers[call_id] = asyncio.Event()
        try:
            async with aclosing(submit({MAX_UNCACHED: max_uncached})) as outputs:
                if first := await _first_unless(outputs, declined.wait):
                    yield first
                    async for tokens in outputs:
                        yield tokens
                    return
        finally:
            del self._offers[call_id]

        transfer = await gateway.get_transfer()
        if transfer.params_json and (left_s := transfer.deadline - time.time()) > 0:
            # Past the deadline the prefiller may reuse the blocks, giving a wrong answer.
            extra = {"kv_transfer_params": json.loads(transfer.params_json)}
            async with aclosing(submit(extra)) as outputs:
                if first := await _first_unless(outputs, lambda: asyncio.sleep(left_s)):
                    first.num_cached_tokens = transfer.num_cached_tokens
                    yield first
                    async for tokens in outputs:
                        yield tokens
                    return
        if transfer.params_json:
            log.warning("a prefiller's blocks were not read within its --transfer-timeout")
        async with aclosing(submit({})) as outputs:
            async for tokens in outputs:
                yield tokens


async def _first_unless(
    outputs: Outputs, interruption: Callable[[], Awaitable[object]]
) -> pb.Tokens | None:
    """The first output, or None if the interruption comes first, which aborts the request."""
    arrived: list[pb.Tokens] = []

    async def take() -> None:
        arrived.append(await anext(outputs))

    async def wait() -> None:
        await interruption()

    await first_of(take(), wait())
    return arrived[0] if arrived else None
