"""One unit's way through an encoder: join, look up, upload, encode, store.

Calls for the same unit share one encoding (single-flight). The first caller, the leader, uploads
the pixels while the others wait. If it leaves before its upload ends, another caller takes over.
"""

import asyncio
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from chiasm.cache.store import CacheStore
from chiasm.encoder import metrics
from chiasm.encoder.batcher import Batcher
from chiasm.encoder.layouts import Layouts
from chiasm.encoder.model import Unit
from chiasm.models.family import Family
from chiasm.runtime.budget import Budget
from chiasm.runtime.errors import InvalidRequest, Unavailable
from chiasm.runtime.telemetry.logs import request_id
from chiasm.wire import messages
from chiasm.wire.rpc.streams import ServerStream
from chiasm.wire.types import Embedding, TensorSpec, UnitShape
from chiasm.wire.v1 import encoder_pb2 as pb
from chiasm.wire.v1.peer_pb2 import DescribeResponse

Stream: TypeAlias = ServerStream[pb.EncodeRequest, pb.EncodeResponse]
UPLOAD_TIMEOUT_S = 30


@dataclass(frozen=True)
class Encoded:
    embedding: Embedding
    stored: bool


class UploadLost(Exception):
    """The leader left, or timed out, before it had uploaded the pixels."""


@dataclass(eq=False)
class SharedEncoding:
    """One encoding, shared by all callers that want its key. It ends when the last one leaves."""

    task: "asyncio.Task[Encoded]" = field(init=False)
    pixels_wanted: asyncio.Event = field(default_factory=asyncio.Event)
    pixels: "asyncio.Future[memoryview | None]" = field(default_factory=asyncio.Future)
    num_callers: int = 0


class EncoderService:
    def __init__(
        self,
        family: Family,
        description: DescribeResponse,
        batcher: Batcher,
        store: CacheStore,
        layouts: Layouts | None = None,
    ) -> None:
        self._family = family
        self._description = description
        self._batcher = batcher
        self._store = store
        self._layouts = layouts
        self._budget = Budget(description.max_queued_bytes, "max-queued-bytes")
        self._encodings: dict[bytes, SharedEncoding] = {}

    async def handle(self, stream: Stream) -> None:
        start = (await stream.read("start")).start
        shape = self._checked_shape(start)
        if start.layout_only and self._layouts:
            with self._budget.take(shape.num_bytes):
                layout = messages.layout_message(await self._layouts.get(start.unit_key, shape))
            await stream.write(pb.EncodeResponse(layout=layout))
            return
        spec = self._family.embedding_spec(shape, self._description.dtype)
        while True:
            try:
                encoded = await self._encode_once(stream, start.unit_key, shape, spec)
                break
            except UploadLost:
                continue  # become the leader, or join a caller that already has
        if encoded.stored and not start.inline:
            await stream.write(
                pb.EncodeResponse(stored=pb.Stored(), work_seconds=encoded.embedding.work_s)
            )
            return
        if not encoded.stored:
            metrics.INLINE_FALLBACKS.inc()
        for chunk in messages.tensor_chunks(start.unit_key, encoded.embedding):
            await stream.write(pb.EncodeResponse(tensor=chunk))

    def _checked_shape(self, start: pb.EncodeStart) -> UnitShape:
        if start.fingerprint != self._description.fingerprint:
            raise Unavailable("This encoder has another fingerprint.", code="fingerprint_mismatch")
        shape = messages.read_shape(start.shape)
        # A shape that the tower cannot take would fail every unit in its batch.
        if not self._family.media.makes(shape):
            raise InvalidRequest(f"This model has no unit of {replace(shape, splice=None)}.")
        return shape

    async def _encode_once(
        self, stream: Stream, key: bytes, shape: UnitShape, spec: TensorSpec
    ) -> Encoded:
        encoding = self._encodings.get(key)
        leading = encoding is None or encoding.task.done()
        if encoding is None or leading:
            encoding = self._encodings[key] = SharedEncoding()
            encoding.task = asyncio.create_task(self._produce(encoding, key, shape, spec))
        else:
            metrics.JOINED_UNITS.inc()
        encoding.num_callers += 1
        try:
            if leading:
                await self._upload(encoding, stream, shape)
            encoded = await asyncio.shield(encoding.task)
            if leading:
                return encoded
            # Only the leader reports the work, so that it is counted once.
            return replace(encoded, embedding=replace(encoded.embedding, work_s=0))
        finally:
            encoding.num_callers -= 1
            if not encoding.num_callers:
                encoding.task.cancel()
                if self._encodings.get(key) is encoding:
                    del self._encodings[key]

    async def _upload(self, encoding: SharedEncoding, stream: Stream, shape: UnitShape) -> None:
        """Asks the leader for the pixels, unless a cache hit or a refusal comes first."""
        pixels = None
        try:
            # The end of the task also wakes this wait; `done()` below tells the two apart.
            encoding.task.add_done_callback(lambda _: encoding.pixels_wanted.set())
            await encoding.pixels_wanted.wait()
            if not encoding.task.done():
                async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                    await stream.write(pb.EncodeResponse(pixels_wanted=pb.PixelsWanted()))
                    pixels = await stream.read_bytes("pixel_chunk", shape.num_bytes)
        except TimeoutError:
            raise Unavailable("The unit's pixels did not arrive in time.") from None
        finally:
            if not encoding.pixels.done():
                encoding.pixels.set_result(pixels)

    async def _produce(
        self, encoding: SharedEncoding, key: bytes, shape: UnitShape, spec: TensorSpec
    ) -> Encoded:
        with self._budget.take(shape.num_bytes + spec.num_bytes):
            # The unit may have been stored since the caller looked.
            if cached := await self._store.get_units({key: spec}):
                return Encoded(cached[key], stored=True)
            encoding.pixels_wanted.set()
            pixels = await encoding.pixels
            if pixels is None:
                raise UploadLost
            embedding = await self._batcher.encode(request_id.get(), Unit(shape, pixels))
            return Encoded(embedding, await self._store.put_unit(key, embedding))
