"""One request's choices, each a Generate call to a decoder."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from chiasm.errors import RequestError, Unavailable
from chiasm.gateway import metrics
from chiasm.gateway.job import Job, Output, Result, Visit
from chiasm.gateway.media import RequestMedia
from chiasm.gateway.model import ServedModel
from chiasm.gateway.output.choice import ChoiceReader
from chiasm.gateway.prompt.tokens import PromptTokens
from chiasm.rpc import wire
from chiasm.rpc.pool import Peer
from chiasm.rpc.streams import ClientStream, open_stream
from chiasm.v1 import decoder_pb2 as pb
from chiasm.v1.decoder_pb2_grpc import DecoderServiceStub

Stream: TypeAlias = ClientStream[pb.GenerateRequest, pb.GenerateResponse]
# Takes the result so far, and what has just been added to it.
Listener: TypeAlias = Callable[[Result, Output], Awaitable[None]]

SEED_RANGE = 2**63


class StreamInterrupted(RequestError):
    """A decoder was lost after the client saw part of its answer, so no other can take over."""

    http_status = 503
    default_code = "stream_interrupted"


@dataclass
class Generation:
    model: ServedModel
    job: Job
    tokens: PromptTokens
    media: RequestMedia
    fingerprint: str
    visit: Visit
    listener: Listener | None
    result: Result = field(init=False)
    _began: float = field(default_factory=time.perf_counter)
    _has_tokens: bool = False

    def __post_init__(self) -> None:
        choices = [Output(index) for index in range(self.job.num_choices)]
        self.result = Result(self.tokens.token_ids, choices)

    async def run_choice(self, index: int, peer: Peer) -> None:
        """May be called again with another peer after it raised Unavailable or Overloaded."""
        self.result.choices[index] = choice = Output(index)
        stream: Stream
        with open_stream("decoder", peer.stub(DecoderServiceStub).Generate) as stream:
            await stream.write(pb.GenerateRequest(start=self._start(index)))
            reply = await stream.read()
            if reply.HasField("missing"):
                await self._supply(stream, list(reply.missing.unit_keys))
                reply = await stream.read()
            self._note_first_tokens(reply.tokens)
            try:
                await self._relay(stream, reply.tokens, choice)
            except Unavailable as error:
                if self.listener:
                    raise StreamInterrupted(error.message) from None
                raise

    def _start(self, index: int) -> pb.GenerateStart:
        start = pb.GenerateStart(
            token_ids=self.tokens.token_ids,
            fingerprint=self.fingerprint,
            cache_salt=self.job.prompt.cache_salt,
            sampling=self.job.sampling,
        )
        if index and start.sampling.HasField("seed"):  # or all choices would be the same
            start.sampling.seed = (start.sampling.seed + index) % SEED_RANGE
        keys = (key for item in self.media.items for key in item.unit_keys)
        for key, (offset, num_rows) in zip(keys, self.tokens.spans, strict=True):
            inline = key in self.media.inline
            start.spans.add(unit_key=key, offset=offset, num_rows=num_rows, inline=inline)
        return start

    async def _supply(self, stream: Stream, keys: list[bytes]) -> None:
        await self.media.recover(keys)
        for key in keys:
            for chunk in wire.tensor_chunks(key, self.media.inline[key]):
                await stream.write(pb.GenerateRequest(tensor=chunk))

    def _note_first_tokens(self, tokens: pb.Tokens) -> None:
        if not self._has_tokens:
            self._has_tokens, now = True, time.perf_counter()
            self.result.num_cached_tokens = tokens.num_cached_tokens
            self.visit.spent("prefill", now - self._began)
            kind = "media" if self.tokens.spans else "text"
            metrics.FIRST_TOKEN_SECONDS.labels(kind).observe(now - self.visit.arrived)

    async def _relay(self, stream: Stream, tokens: pb.Tokens, choice: Output) -> None:
        reader = ChoiceReader(self.model.tokenizer, self.job, choice.index)
        while True:
            arrived = time.perf_counter()
            output = reader.read(tokens)
            # Log-probabilities that a listener has passed on are too large to keep as well.
            choice.extend(
                replace(output, logprobs=[]) if self.listener and output.logprobs else output
            )
            if self.listener:
                await self.listener(self.result, output)
            if output.finish_reason:
                return
            tokens = (await stream.read()).tokens
            metrics.INTER_TOKEN_SECONDS.observe(time.perf_counter() - arrived)
