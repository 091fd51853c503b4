"""Sends each unit to the encoder that its key picks.

The choice is by rendezvous hashing, and passes over an encoder only if it is full, slow or gone. An
encoder joins calls for one unit, so no distributed lock is needed to encode each once.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from cachetools import TTLCache

from chiasm.cache.layouts import recent_layouts
from chiasm.preprocessor import metrics
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import Overloaded, Unavailable, UpstreamUnavailable
from chiasm.wire import messages
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.pool import MAX_LOST_PEERS, Pool
from chiasm.wire.rpc.ranking import by_affinity, slow_last
from chiasm.wire.rpc.retries import Retries
from chiasm.wire.rpc.streams import ClientStream, chunks, open_stream
from chiasm.wire.types import Embedding, Layout, TensorSpec, UnitShape
from chiasm.wire.v1 import encoder_pb2 as pb
from chiasm.wire.v1.encoder_pb2_grpc import EncoderServiceStub
from chiasm.wire.v1.peer_pb2 import DescribeResponse

T = TypeVar("T")

FULL_TIMEOUT_S = 300  # how long a unit of an admitted request waits while every encoder is full
MAX_SUSPECTS, SUSPICION_S = 10_000, 30
# One request fills no more than this share of the pool's queues, so others still find room.
REQUEST_SHARE = 1 / 4


@dataclass(frozen=True)
class EncodeTask:
    """One unit to encode. With `inline`, its embedding comes back in the reply."""

    fingerprint: str
    key: bytes
    shape: UnitShape
    spec: TensorSpec
    pixels: memoryview
    inline: bool
    note_work: Callable[[float], None] = lambda seconds: None


class Encoders:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # The encoders that each unit may have killed, so that a client's retries spare the rest.
        self._lost: TTLCache[bytes, frozenset[str]] = TTLCache(MAX_SUSPECTS, SUSPICION_S)
        self._layouts = recent_layouts()

    def admit(self, fingerprint: str) -> int:
        """Refuses new work that no encoder can do. Returns the bytes it may have under way."""
        if not (peers := self._matching(fingerprint)):
            raise self._unavailable()
        return int(sum(peer.description.max_queued_bytes for peer in peers) * REQUEST_SHARE)

    async def admit_again(self, fingerprint: str) -> int:
        """As `admit`, for a request that is under way: an encoder may be about to return."""
        retries = Retries(self._pool.role)
        while not self._matching(fingerprint):
            await retries.wait_after(self._unavailable())
        return self.admit(fingerprint)

    async def encode(self, task: EncodeTask) -> Embedding | None:
        """Returns the embedding if it came inline, and None if it is in the cache."""
        return await self._call(task.fingerprint, task.key, partial(_encode_on, task=task))

    async def layout(self, fingerprint: str, salt: str, shape: UnitShape) -> Layout:
        """What vLLM's processor makes of a unit that has only its recipe."""
        message = messages.shape_message(shape)
        # With the salt, or a quick answer would tell a tenant the exact size of another's file.
        key = digest(fingerprint, salt, message.SerializeToString())
        if (layout := self._layouts.get(key)) is None:
            self.admit(fingerprint)
            start = pb.EncodeStart(
                fingerprint=fingerprint, unit_key=key, shape=message, layout_only=True
            )
            layout = await self._call(fingerprint, key, partial(_measure_on, start=start))
            self._layouts[key] = layout
        return layout

    async def _call(self, fingerprint: str, key: bytes, ask: Callable[[Peer], Awaitable[T]]) -> T:
        retries = Retries(self._pool.role, FULL_TIMEOUT_S)

        def ranked() -> list[Peer]:
            if len(self._lost.get(key, ())) >= MAX_LOST_PEERS:
                raise UpstreamUnavailable(
                    f"{MAX_LOST_PEERS} encoders were lost while they had this image, so it goes to "
                    "no other for now."
                )
            return slow_last(by_affinity(self._matching(fingerprint), key))

        async def attempt(peer: Peer) -> T:
            instance = peer.description.instance_id
            try:
                return await ask(peer)
            except Unavailable:
                self._lost[key] = self._lost.get(key, frozenset()) | {instance}
                raise

        while True:
            try:
                return await self._pool.call(ranked, attempt)
            except (Overloaded, Unavailable) as error:
                with metrics.STALLED.track_inprogress():
                    await retries.wait_after(error)

    def describe(self) -> DescribeResponse:
        devices = (peer.description.encoder_device for peer in self._pool.ready())
        return DescribeResponse(encoder_device=next(devices, ""))

    def _matching(self, fingerprint: str) -> list[Peer]:
        return [peer for peer in self._pool.ready() if peer.description.fingerprint == fingerprint]

    def _unavailable(self) -> Unavailable:
        if not self._pool.ready():
            return self._pool.unavailable()
        return Unavailable(
            "No encoder has the decoder's fingerprint. Give both the same weights and dtype.",
            code="fingerprint_mismatch",
        )


async def _measure_on(peer: Peer, start: pb.EncodeStart) -> Layout:
    stream: ClientStream[pb.EncodeRequest, pb.EncodeResponse]
    with open_stream("encoder", peer.stub(EncoderServiceStub).Encode, among=peer.streams) as stream:
        await stream.write(pb.EncodeRequest(start=start))
        return messages.read_layout((await stream.read()).layout)


async def _encode_on(peer: Peer, task: EncodeTask) -> Embedding | None:
    stream: ClientStream[pb.EncodeRequest, pb.EncodeResponse]
    began, num_ahead = time.monotonic(), peer.calls.count
    with open_stream("encoder", peer.stub(EncoderServiceStub).Encode, among=peer.streams) as stream:
        start = pb.EncodeStart(
            fingerprint=task.fingerprint,
            unit_key=task.key,
            shape=messages.shape_message(task.shape),
            inline=task.inline,
        )
        await stream.write(pb.EncodeRequest(start=start))
        reply = await stream.read()
        if reply.HasField("pixels_wanted"):
            for chunk in chunks(task.pixels):
                await stream.write(pb.EncodeRequest(pixel_chunk=chunk))
            reply = await stream.read()
            peer.speed.record(task.shape.num_bytes * num_ahead, time.monotonic() - began)
        if reply.HasField("stored"):
            task.note_work(reply.work_seconds)
            return None
        counter, whole = messages.ChunkCounter(task.spec), bytearray(task.spec.num_bytes)
        while True:
            offset, data = counter.add(reply.tensor)
            whole[offset : offset + len(data)] = data
            if counter.is_whole:
                return Embedding(task.spec, memoryview(whole))
            reply = await stream.read()
