"""The Prepare call."""

import asyncio
from typing import TypeAlias

from chiasm.preprocessor.stages.encode import Preparation, Resources
from chiasm.runtime.budget import Budget, Lease
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire import messages
from chiasm.wire.rpc.streams import ServerStream
from chiasm.wire.types import DTYPE_BYTES, Embedding
from chiasm.wire.v1 import preprocessor_pb2 as pb

Stream: TypeAlias = ServerStream[pb.PrepareRequest, pb.PrepareResponse]


class PreprocessorService:
    def __init__(self, shared: Resources) -> None:
        self._shared = shared
        self._requests = Budget(shared.options.max_media_requests, "max-media-requests")
        self._media_bytes = Budget(shared.options.max_media_bytes, "max-media-bytes")

    async def handle(self, stream: Stream) -> None:
        start = (await stream.read("start")).start
        if start.dtype not in DTYPE_BYTES:
            raise InvalidRequest(f"The dtype must be one of {', '.join(DTYPE_BYTES)}.")
        one_reply_at_a_time = asyncio.Lock()  # nothing may come between a tensor's chunks

        async def send_inline(key: bytes, embedding: Embedding) -> None:
            async with one_reply_at_a_time:
                for chunk in messages.tensor_chunks(key, embedding):
                    await stream.write(pb.PrepareResponse(tensor=chunk))

        async def send_progress(reply: pb.PrepareResponse) -> None:
            async with one_reply_at_a_time:
                await stream.write(reply)

        preparation = Preparation(self._shared, start, send_inline, send_progress)
        url_bytes = sum(item.url_bytes for item in start.items)
        self._media_bytes.check(url_bytes)
        with (
            await _admit(self._requests, 1, start),
            await _admit(self._media_bytes, url_bytes, start) as lease,
        ):
            await preparation.load(await stream.read_bytes("url_chunk", url_bytes), lease)
            layouts = map(messages.layout_message, await preparation.plan())
            await stream.write(pb.PrepareResponse(plan=pb.PreparePlan(layouts=layouts)))
            await stream.read("proceed")
            await preparation.encode()
            await stream.write(pb.PrepareResponse(done=pb.PrepareDone()))


async def _admit(budget: Budget, amount: int, start: pb.PrepareStart) -> Lease:
    """Takes from the budget, or refuses if it is full. A call for single units belongs to a request
    that was already admitted, so it waits instead."""
    if start.wanted_unit_keys or start.repair_unit_keys:
        return await budget.wait_for(amount)
    return budget.take(amount)
