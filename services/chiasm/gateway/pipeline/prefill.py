"""Sends a prompt to a prefiller. If that fails, the decoder computes the prompt itself."""

import logging
from dataclasses import dataclass

from chiasm.gateway.media.request_media import RequestMedia
from chiasm.gateway.media.sender import EmbeddingSender, Stream
from chiasm.runtime.concurrency import Tasks
from chiasm.runtime.errors import RequestError
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.ranking import Ranking
from chiasm.wire.rpc.streams import open_stream
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.decoder_pb2_grpc import DecoderServiceStub

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prefillers:
    """The prefillers that could take one prompt, the best first."""

    pool: Pool
    ranked: Ranking

    def matching(self, decoder: Peer) -> list[Peer]:
        """The prefillers with this decoder's weights. Others' KV blocks would corrupt answers."""
        own = decoder.description
        return [
            peer
            for peer in (self.ranked() if own.takes_transfers else ())
            if (peer.description.weights_id, peer.description.fingerprint)
            == (own.weights_id, own.fingerprint)
        ]

    async def prefill(
        self, start: pb.GenerateStart, media: RequestMedia, decoder: Peer
    ) -> pb.Tokens:
        """Returns a prefiller's reply, with no transfer if all failed. Modifies `start`."""
        start.prefill_only, start.num_choices, start.parser_json = True, 1, ""
        start.sampling.CopyFrom(pb.Sampling(max_tokens=1, temperature=0))
        try:
            return await self.pool.call(
                lambda: self.matching(decoder), lambda p: _ask(p, start, media)
            )
        except RequestError as error:  # if the request is bad, the decoder will report it
            log.warning("the decoder computes this prompt: %s", error.message)
            return pb.Tokens()


async def _ask(peer: Peer, start: pb.GenerateStart, media: RequestMedia) -> pb.Tokens:
    method = peer.stub(DecoderServiceStub).Generate
    stream: Stream
    with open_stream("prefiller", method, caller_closes=True, among=peer.streams) as stream:
        async with Tasks(stream.fail) as tasks:
            tasks.start(stream.write(pb.GenerateRequest(start=start)))
            sender = EmbeddingSender(stream, media, tasks)
            while not (reply := await stream.read()).HasField("tokens"):
                sender.answer(reply)
    return reply.tokens
