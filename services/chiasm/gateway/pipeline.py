"""A request's way through the services: prepare media, tokenise, generate."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from grpc.aio import AioRpcError

from chiasm.cache.keys import digest
from chiasm.concurrency import gather, off_loop
from chiasm.gateway import metrics
from chiasm.gateway.generation import Generation, Listener
from chiasm.gateway.job import Job, Prompt, Result, Visit
from chiasm.gateway.media import RequestMedia
from chiasm.gateway.model import ServedModel
from chiasm.gateway.prompt.tokens import PromptTokens, check_fit, tokenize
from chiasm.rpc.pool import Peer, Pool, by_affinity
from chiasm.units import Layout
from chiasm.v1.peer_pb2 import DescribeResponse

TOKENIZING_COST = 100  # a character takes as long as hashing this many bytes, at least
# A decoder keeps its conversations until it carries this much more than the average.
AFFINITY_LOAD_FACTOR = 1.25
AFFINITY_SLACK_CALLS = 4


class Pipeline:
    def __init__(self, model: ServedModel, preprocessors: Pool, decoders: Pool) -> None:
        self.model = model
        self._preprocessors = preprocessors
        self._decoders = decoders

    def check_ready(self) -> None:
        """Once started, text can be served without preprocessors, so only decoders count."""
        self.decoder_description()
        if not self._preprocessors.has_been_ready:
            raise self._preprocessors.unavailable()

    def decoder_description(self) -> DescribeResponse:
        """The pool admits only decoders that agree on everything that matters here."""
        if not (ready := self._decoders.ready()):
            raise self._decoders.unavailable()
        return ready[0].description

    async def encoder_device(self) -> str | None:
        """Asked anew, since encoders may have joined the preprocessor after it joined us."""
        for peer in self._preprocessors.ready()[:1]:
            with suppress(AioRpcError):
                return (await peer.describe()).encoder_device or None
        return None

    async def run(self, job: Job, visit: Visit, listener: Listener | None = None) -> Result:
        decoder = self.decoder_description()
        media = RequestMedia(self._preprocessors, job.prompt, decoder, visit)
        wanted = max(1, job.sampling.max_tokens, job.sampling.min_tokens)
        tokens = await self._tokenize(job.prompt, media, decoder.max_model_len, wanted)

        generation = Generation(
            self.model, job, tokens, media, decoder.fingerprint, visit, listener
        )

        async def choose(index: int) -> None:
            peers = self._rank_decoders(job.prompt, media)
            await self._decoders.call(peers, partial(generation.run_choice, index))

        await gather(map(choose, range(job.num_choices)))
        result = generation.result
        metrics.TOKENS.labels("prompt").inc(len(tokens.token_ids))
        metrics.TOKENS.labels("cached").inc(result.num_cached_tokens)
        metrics.TOKENS.labels("completion").inc(result.num_completion_tokens)
        return result

    async def token_ids(self, prompt: Prompt, visit: Visit) -> list[int]:
        """The prompt's tokens, from files' headers alone: nothing is decoded or encoded."""
        decoder = self.decoder_description()
        media = RequestMedia(self._preprocessors, prompt, decoder, visit)
        return (await self._tokenize(prompt, media, decoder.max_model_len, None)).token_ids

    async def _tokenize(
        self, prompt: Prompt, media: RequestMedia, context: int, wanted: int | None
    ) -> PromptTokens:
        """Has the media encoded too, if there is room for an answer of `wanted` tokens."""
        model, tokens = self.model, PromptTokens([], [])

        async def approve(layouts: Sequence[Layout]) -> bool:
            nonlocal tokens
            size = len(prompt.content) + sum(len(text) for item in layouts for text in item.texts)
            arguments = (prompt, layouts, model.tokenizer, model.family.chat, context)
            tokens = await off_loop(size * TOKENIZING_COST, tokenize, *arguments)
            if wanted is not None:
                check_fit(prompt, tokens, wanted, context)
            return wanted is not None

        await (media.prepare(approve) if prompt.media else approve([]))
        return tokens

    def _rank_decoders(self, prompt: Prompt, media: RequestMedia) -> list[Peer]:
        """First the decoder that holds the conversation's prefix, unless it is far the busiest."""
        peers = self._decoders.ready()
        if len(peers) < 2:
            return peers
        first_item = media.items[0].source_key if prompt.opens_with_media else b""
        key = digest(prompt.cache_salt, prompt.opening, first_item)
        average = sum(peer.num_calls for peer in peers) / len(peers)
        limit = average * AFFINITY_LOAD_FACTOR + AFFINITY_SLACK_CALLS
        return sorted(by_affinity(peers, key), key=lambda peer: peer.num_calls > limit)
