"""One request's media, through the preprocessors."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeAlias

from chiasm.concurrency import off_loop
from chiasm.errors import RequestError
from chiasm.gateway.job import Media, Prompt, Visit
from chiasm.rpc import wire
from chiasm.rpc.pool import Peer, Pool
from chiasm.rpc.streams import CHUNK_BYTES, ClientStream, open_stream
from chiasm.units import Embedding, Layout
from chiasm.v1 import preprocessor_pb2 as pb
from chiasm.v1.common_pb2 import TensorChunk
from chiasm.v1.peer_pb2 import DescribeResponse
from chiasm.v1.preprocessor_pb2_grpc import PreprocessorServiceStub

Stream: TypeAlias = ClientStream[pb.PrepareRequest, pb.PrepareResponse]
# Sees the layouts before any pixel is decoded, and says whether to go on.
Approval: TypeAlias = Callable[[list[Layout]], Awaitable[bool]]

KINDS = {"image": pb.MEDIA_KIND_IMAGE, "video": pb.MEDIA_KIND_VIDEO}


class RequestMedia:
    def __init__(self, pool: Pool, prompt: Prompt, decoder: DescribeResponse, visit: Visit) -> None:
        self._pool = pool
        self._prompt = prompt
        self._decoder = decoder
        self._visit = visit
        self._repairing = asyncio.Lock()
        self.items: Sequence[pb.PreparedItem] = ()
        self.inline: dict[bytes, Embedding] = {}  # the embeddings that the cache could not carry

    async def prepare(self, approve: Approval) -> None:
        result = await self._call([(media, b"") for media in self._prompt.media], (), approve)
        self.items = result.items
        self._visit.num_cached_units += result.num_cached_units
        self._visit.num_encoded_units += result.num_encoded_units

    async def recover(self, keys: Collection[bytes]) -> None:
        """Makes sure that `inline` holds these units. Evicted ones are encoded again."""
        async with self._repairing:  # several choices may miss the same units
            lost = set(keys) - self.inline.keys()
            wanted, sources = set(lost), []
            for media, item in zip(self._prompt.media, self.items, strict=True):
                if not wanted.isdisjoint(item.unit_keys):
                    wanted.difference_update(item.unit_keys)
                    sources.append((media, item.source_key))
            if lost:
                await self._call(sources, lost, None)
            if not lost <= self.inline.keys():
                raise RequestError("An evicted embedding could not be made again.")

    async def _call(
        self,
        sources: Sequence[tuple[Media, bytes]],
        repairs: Collection[bytes],
        approve: Approval | None,
    ) -> pb.PrepareResult:
        urls = await off_loop(
            sum(len(media.url) for media, _ in sources),
            lambda: [media.url.encode() for media, _ in sources],
        )
        start = pb.PrepareStart(
            fingerprint=self._decoder.fingerprint,
            dtype=self._decoder.dtype,
            cache_salt=self._prompt.cache_salt,
            options_json=json.dumps(self._prompt.media_options),
            repair_unit_keys=repairs,
        )
        for (media, source_key), url in zip(sources, urls, strict=True):
            start.items.add(
                kind=KINDS[media.kind],
                param=media.param,
                url_bytes=len(url),
                low_detail=media.low_detail,
                expected_source_key=source_key,
            )

        async def attempt(peer: Peer) -> pb.PrepareResult:
            stream: Stream
            with open_stream("preprocessor", peer.stub(PreprocessorServiceStub).Prepare) as stream:
                await stream.write(pb.PrepareRequest(start=start))
                await _send_urls(stream, urls)
                layouts = [wire.read_layout(item) for item in (await stream.read()).plan.layouts]
                if approve and not await approve(layouts):
                    return pb.PrepareResult()
                await stream.write(pb.PrepareRequest(proceed=pb.PrepareProceed()))
                return await self._receive(stream)

        peers = sorted(self._pool.ready(), key=lambda peer: (peer.num_calls, random.random()))
        result = await self._pool.call(peers, attempt)
        for stage, seconds in result.stage_seconds.items():
            self._visit.spent(stage, seconds)
        return result

    async def _receive(self, stream: Stream) -> pb.PrepareResult:
        async def read_chunk() -> TensorChunk:
            return (await stream.read()).tensor

        while (reply := await stream.read()).HasField("tensor"):
            key, spec = reply.tensor.unit_key, wire.tensor_spec(reply.tensor)
            if key not in self.inline:
                self._visit.held_bytes.grow(spec.num_bytes)
            self.inline[key] = await wire.read_tensor(reply.tensor, spec, read_chunk)
        return reply.result


async def _send_urls(stream: Stream, urls: Sequence[bytes]) -> None:
    """Small URLs share a message, since each message costs a turn of both event loops."""
    pending = b""
    for url in urls:
        for begin in range(0, len(url), CHUNK_BYTES):
            pending += url[begin : begin + CHUNK_BYTES]
            if len(pending) >= CHUNK_BYTES:
                await stream.write(pb.PrepareRequest(url_chunk=pending))
                pending = b""
    if pending:
        await stream.write(pb.PrepareRequest(url_chunk=pending))
