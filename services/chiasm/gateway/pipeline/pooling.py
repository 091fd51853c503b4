"""One input's call to the decoder of a pooling model."""

import numpy as np
from numpy.typing import NDArray

from chiasm.gateway import metrics
from chiasm.gateway.context import RequestContext
from chiasm.gateway.media.request_media import RequestMedia
from chiasm.gateway.media.sender import EmbeddingSender, Stream
from chiasm.gateway.pipeline.generation import system_fingerprint
from chiasm.runtime.concurrency import Tasks
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.streams import open_stream
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.decoder_pb2_grpc import DecoderServiceStub

Rows = NDArray[np.float32]  # one score, one embedding, or one for each token


async def pool_on(
    peer: Peer, start: pb.GenerateStart, media: RequestMedia, ctx: RequestContext
) -> Rows:
    method, values = peer.stub(DecoderServiceStub).Generate, bytearray()
    stream: Stream
    with open_stream(
        "decoder", method, caller_closes=bool(start.spans), among=peer.streams
    ) as stream:
        async with Tasks(stream.fail) as tasks:
            tasks.start(stream.write(pb.GenerateRequest(start=start)))
            sender = EmbeddingSender(stream, media, tasks)
            while True:
                reply = await stream.read()
                sender.answer(reply)
                values += reply.pooled.values
                if reply.pooled.is_last:
                    break
    ctx.system_fingerprint = system_fingerprint(ctx.owner, peer.description)
    used = {"prompt": len(start.token_ids), "cached": reply.pooled.num_cached_tokens}
    ctx.pooled_tokens.update(used)
    for kind, count in used.items():
        metrics.TOKENS.labels(kind, *ctx.owner).inc(count)
    return np.frombuffer(values, "<f4").reshape(-1, reply.pooled.width)
