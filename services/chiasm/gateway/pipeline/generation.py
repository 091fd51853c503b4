"""One request's Generate calls: its tokens, and the units that the decoder asks for meanwhile.

If a decoder is lost, the prompt and each choice's tokens go to another, and the gateway's parsers
keep their state. That engine takes the tokens as it would after a preemption, so penalties, limits
and seeds carry on.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace

from chiasm.gateway import metrics
from chiasm.gateway.context import RequestContext
from chiasm.gateway.media.request_media import RequestMedia
from chiasm.gateway.media.sender import EmbeddingSender, Stream
from chiasm.gateway.output.choice import ChoiceReader
from chiasm.gateway.pipeline.prefill import Prefillers
from chiasm.gateway.pipeline.start import start_message
from chiasm.gateway.pipeline.timer import TokenTimer
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Job
from chiasm.gateway.result import Delta, Event, Finished, Output, Result, Started
from chiasm.models.prompt.splice import PromptTokens
from chiasm.runtime.concurrency import Tasks
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import Overloaded, RequestError, Unavailable
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.pool import MAX_LOST_PEERS, Owner, Pool
from chiasm.wire.rpc.ranking import Ranking
from chiasm.wire.rpc.retries import Retries
from chiasm.wire.rpc.streams import open_stream
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.decoder_pb2_grpc import DecoderServiceStub
from chiasm.wire.v1.peer_pb2 import DescribeResponse

# What a token and a log-probability count against --max-held-bytes. As with a request's body, that
# is about a quarter of the memory that each takes while the reply is built.
TOKEN_BYTES, SCORE_BYTES = 16, 256
CHARGE_STEP_BYTES = 64 * 1024
MOVE_TIMEOUT_S = 120  # that an answer which has lost its decoder waits for room on another


class StreamInterrupted(RequestError):
    """A decoder was lost after the client saw part of its answer, and no other could take over."""

    http_status = 503
    default_code = "stream_interrupted"


class NoRoomForReply(Overloaded):
    """Replies have outgrown twice --max-held-bytes. Only this refusal may come mid-answer."""


@dataclass
class Generation:
    model: ServedModel
    job: Job
    tokens: PromptTokens
    media: RequestMedia
    ctx: RequestContext
    streamed: bool  # whether Deltas are yielded
    prefillers: Prefillers | None = None  # set if the prompt is long enough for a prefiller
    _began: float = field(default_factory=time.perf_counter)
    _started: bool = False
    _transferred_at: float | None = None
    _num_kept_bytes: int = 0
    _num_charged_bytes: int = 0
    _num_lost: int = 0  # decoders

    def __post_init__(self) -> None:
        indices = range(self.job.num_choices)
        self._result = Result(self.tokens.token_ids, [Output(index) for index in indices])
        # Of the choices that have not ended. They carry on when another decoder takes over.
        self._readers = {n: ChoiceReader(self.model.tokenizer, self.job, n) for n in indices}

    async def events(self, decoders: Pool, ranked: Ranking) -> AsyncGenerator[Event, None]:
        """Yields the answer's events. If its decoder is lost, the next goes on from its tokens."""
        retries: Retries | None = None
        try:
            while True:
                try:
                    for attempt in decoders.attempts(lambda: self._able(ranked())):
                        with attempt as peer, self._counting_losses():
                            async with aclosing(self._call(peer)) as events:
                                async for event in events:
                                    yield event
                            return
                except Overloaded as refusal:  # which an answer that has begun waits out
                    if not self._started or isinstance(refusal, NoRoomForReply):
                        raise
                    retries = retries or Retries(decoders.role, MOVE_TIMEOUT_S)
                    await retries.wait_after(refusal)
        except Unavailable as error:
            if self.streamed and self._started:
                raise StreamInterrupted(error.message) from None
            raise

    @contextmanager
    def _counting_losses(self) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            self._num_lost += 1
            raise

    def _able(self, peers: Sequence[Peer]) -> list[Peer]:
        """Those that can go on with the answer: they have its weights, and room for its tokens."""
        if not self._started:
            return list(peers)
        written = max(len(self._result.choices[index].token_ids) for index in self._readers)
        return [
            peer
            for peer in (peers if self._num_lost < MAX_LOST_PEERS else ())
            if system_fingerprint(self.ctx.owner, peer.description) == self.ctx.system_fingerprint
            and peer.description.max_model_len > len(self.tokens.token_ids) + written
        ]

    async def _call(self, peer: Peer) -> AsyncGenerator[Event, None]:
        result, readers, has_moved = self._result, self._readers, self._started
        timer = TokenTimer(self.ctx.owner, is_timed=not (self.ctx.is_batch or has_moved))
        self.ctx.system_fingerprint = system_fingerprint(self.ctx.owner, peer.description)
        async with self._open(peer) as (stream, tasks):
            sender = EmbeddingSender(stream, self.media, tasks)
            while readers:
                asked_at = time.perf_counter()
                reply = await stream.read()
                if reply.HasField("prefill_wanted"):
                    tasks.start(self._send_transfer(stream, peer))
                if not reply.HasField("tokens"):
                    self.ctx.unenforced = reply.unenforced.keywords or self.ctx.unenforced
                    sender.answer(reply)
                    continue
                tokens, index = reply.tokens, reply.tokens.choice
                if has_moved and not timer.has_begun:
                    metrics.RESUMED.inc()
                timer.note(index, asked_at)
                if not self._started:
                    result.num_cached_tokens = tokens.num_cached_tokens
                    self.ctx.results.append(result)
                    self._note_first_token(tokens)
                    yield Started(result.prompt_token_ids, result.num_cached_tokens)
                if index not in readers:  # these tokens were in flight when we stopped the choice
                    continue
                output = readers[index].read(tokens)
                if output.finish_reason:
                    del readers[index]
                    if readers and not tokens.finish_reason:  # a stop string has ended it
                        tasks.start(stream.write(pb.GenerateRequest(stop_choice=index)))
                result.choices[index].extend(kept := self._to_keep(output))
                self._charge(kept)
                if self.streamed:
                    yield Delta(output, result)
        timer.finish(result, peer)
        yield Finished(result)

    @asynccontextmanager
    async def _open(self, peer: Peer) -> AsyncIterator[tuple[Stream, Tasks]]:
        """Sends the prompt. Writes run as tasks, so that a refusal is read while one is blocked."""
        method, start = peer.stub(DecoderServiceStub).Generate, self._start()
        if self._started:
            for index in self._readers:
                start.resumed.add(choice=index, token_ids=self._result.choices[index].token_ids)
        elif self.prefillers and self.prefillers.matching(peer):
            start.max_uncached_tokens = self.model.options.max_decoder_prefill_tokens
        writes_later = bool(start.spans or start.max_uncached_tokens or start.num_choices > 1)
        stream: Stream
        with open_stream(
            "decoder", method, caller_closes=writes_later, among=peer.streams
        ) as stream:
            async with Tasks(stream.fail) as tasks:
                tasks.start(stream.write(pb.GenerateRequest(start=start)))
                yield stream, tasks

    def _start(self) -> pb.GenerateStart:
        job = self.job
        start = start_message(self.model, job.model, job.prompt, self.tokens, self.media, self.ctx)
        start.sampling.CopyFrom(job.sampling.message())
        start.num_choices, start.parser_json = job.num_choices, job.output.parser_json
        if limit := self.model.max_new_tokens:
            start.sampling.max_tokens = min(start.sampling.max_tokens or limit, limit)
        return start

    async def _send_transfer(self, stream: Stream, decoder: Peer) -> None:
        """Has a prefiller compute the prompt, and tells the decoder where its KV blocks are."""
        assert self.prefillers
        prefilled = await self.prefillers.prefill(self._start(), self.media, decoder)
        metrics.REMOTE_PREFILLS.labels("done" if prefilled.HasField("transfer") else "failed").inc()
        if prefilled.HasField("transfer"):
            self._transferred_at = time.perf_counter()
            self.ctx.work_seconds["remote-prefill"] = prefilled.prefill_seconds
        await stream.write(pb.GenerateRequest(transfer=prefilled.transfer))

    def _note_first_token(self, tokens: pb.Tokens) -> None:
        self._started = True
        self.media.note_prefilled(self._began, self._transferred_at)
        if tokens.prefill_seconds:
            self.ctx.work_seconds["prefill"] = tokens.prefill_seconds
        # An engine's prefill time includes its wait for embeddings, which belongs to the encode
        # stage, so it is capped at the prefill stage's own time.
        work, stages = self.ctx.work_seconds, self.ctx.stage_seconds
        for stage in work.keys() & stages.keys() & {"remote-prefill", "prefill"}:
            work[stage] = min(work[stage], stages[stage])
        kind = "media" if self.tokens.spans else "text"
        seconds = time.perf_counter() - self.ctx.arrived
        if not self.ctx.is_batch:
            metrics.FIRST_TOKEN_SECONDS.labels(kind, *self.ctx.owner).observe(seconds)

    def _charge(self, kept: Output) -> None:
        """Counts the reply so far against --max-held-bytes, in steps of CHARGE_STEP_BYTES."""
        num_bytes = self._num_kept_bytes = self._num_kept_bytes + _num_bytes(kept)
        if num_bytes - self._num_charged_bytes > CHARGE_STEP_BYTES:
            try:
                self.ctx.held_bytes.overdraw(num_bytes - self._num_charged_bytes)
            except Overloaded as refusal:
                raise NoRoomForReply(refusal.message) from None
            self._num_charged_bytes = num_bytes

    def _to_keep(self, output: Output) -> Output:
        """The output to keep for the result. A stream's log-probabilities are large and already
        sent, so they are dropped."""
        return replace(output, logprobs=[]) if self.streamed and output.logprobs else output


def system_fingerprint(owner: Owner, decoder: DescribeResponse) -> str:
    """The variant's id, and a hash of its weights, dtype and tokenizer."""
    held = digest(
        decoder.weights_id, decoder.fingerprint, decoder.tokenizer_id, decoder.pooling.settings_id
    )
    return f"{owner.variant}-{held.hex()[:10]}"


def _num_bytes(output: Output) -> int:
    num_scores = sum(len(token.alternatives) + 1 for token in output.logprobs)
    return TOKEN_BYTES * len(output.token_ids) + SCORE_BYTES * num_scores
