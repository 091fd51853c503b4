"""The Prepare call."""

import asyncio
from typing import TypeAlias

from chiasm.budget import Budget
from chiasm.errors import InvalidRequest
from chiasm.preprocessor.preparation import Preparation, Resources
from chiasm.rpc import wire
from chiasm.rpc.streams import ServerStream
from chiasm.units import DTYPE_BYTES, Embedding
from chiasm.v1 import preprocessor_pb2 as pb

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
        one_tensor_at_a_time = asyncio.Lock()

        async def send_inline(key: bytes, embedding: Embedding) -> None:
            async with one_tensor_at_a_time:
                for chunk in wire.tensor_chunks(key, embedding):
                    await stream.write(pb.PrepareResponse(tensor=chunk))

        preparation = Preparation(self._shared, start, send_inline)
        url_bytes = sum(item.url_bytes for item in start.items)
        with self._requests.take(1), self._media_bytes.take(url_bytes) as hold:
            await preparation.load(await stream.read_bytes("url_chunk", url_bytes), hold)
            layouts = map(wire.layout_message, await preparation.plan())
            await stream.write(pb.PrepareResponse(plan=pb.PreparePlan(layouts=layouts)))
            await stream.read("proceed")
            await stream.write(pb.PrepareResponse(result=await preparation.encode()))
