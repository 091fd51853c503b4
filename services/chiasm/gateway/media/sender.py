"""Answers an engine's requests for units in background tasks, so that its tokens keep flowing."""

from contextlib import aclosing
from typing import TypeAlias

from chiasm.gateway.media.request_media import RequestMedia
from chiasm.runtime.concurrency import BatchQueue, Tasks
from chiasm.wire.rpc.streams import ClientStream
from chiasm.wire.v1 import decoder_pb2 as pb

Stream: TypeAlias = ClientStream[pb.GenerateRequest, pb.GenerateResponse]


class EmbeddingSender:
    def __init__(self, stream: Stream, media: RequestMedia, tasks: Tasks) -> None:
        self._stream = stream
        self._media = media
        self._tasks = tasks
        self._missing: BatchQueue[bytes] | None = None

    def answer(self, question: pb.GenerateResponse) -> None:
        """Has `wanted` units encoded and reported ready, and sends `missing` ones inline."""
        for key in question.wanted.unit_keys:
            self._tasks.start(self._send_ready(key))
        for key in question.missing.unit_keys:
            if self._missing is None:
                self._missing = BatchQueue()
                self._tasks.start(self._send_tensors(self._missing))
            self._missing.add(key)

    async def _send_ready(self, key: bytes) -> None:
        await self._media.make_ready(key)
        await self._stream.write(pb.GenerateRequest(ready=key))

    async def _send_tensors(self, missing: BatchQueue[bytes]) -> None:
        while keys := await missing.take():
            async with aclosing(self._media.tensors(keys)) as chunks:
                async for chunk in chunks:
                    await self._stream.write(pb.GenerateRequest(tensor=chunk))
