"""A request's way through the services: plan, tokenise, generate."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from cachetools import TTLCache
from grpc.aio import AioRpcError

from chiasm.gateway.context import RequestContext
from chiasm.gateway.media.request_media import RequestMedia
from chiasm.gateway.pipeline.generation import Generation
from chiasm.gateway.pipeline.pooling import Rows, pool_on
from chiasm.gateway.pipeline.prefill import Prefillers
from chiasm.gateway.pipeline.start import start_message
from chiasm.gateway.prompt.documents import with_documents, with_page_numbers
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.prompt.tokens import check_fit, check_pooling_fit, tokenize
from chiasm.gateway.request import Job, PoolJob, Prompt
from chiasm.gateway.result import Event, Finished, Result
from chiasm.models.prompt.splice import PromptTokens
from chiasm.runtime.concurrency import in_thread_if
from chiasm.runtime.errors import Unavailable
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.ranking import by_affinity, crowded_above, slow_last
from chiasm.wire.types import Layout
from chiasm.wire.v1.peer_pb2 import DescribeResponse

LONG_PROMPT_CHARS = 2600  # a longer prompt is tokenised in a thread
# An adapter whose decoders are gone gets a 503 for as long as they may need to restart, not a 404.
ADAPTER_MEMORY_S, MAX_ADAPTERS = 1800, 4096


class Pipeline:
    def __init__(
        self,
        model: ServedModel,
        preprocessors: Pool,
        decoders: Pool,
        prefillers: Pool | None = None,
    ) -> None:
        self._model = model
        self._preprocessors = preprocessors
        self._decoders = decoders
        self._prefillers = prefillers
        self._adapters: TTLCache[str, None] = TTLCache(MAX_ADAPTERS, ADAPTER_MEMORY_S)

    @property
    def model(self) -> ServedModel:
        """The served model, with the adapters that decoders have had lately."""
        for peer in self._decoders.ready():
            self._adapters.update(dict.fromkeys(peer.description.adapters))
        adapters = tuple(sorted(self._adapters.keys() - {*self._model.names}))
        is_whole = self._decoders.is_whole
        if (adapters, is_whole) != (self._model.adapters, self._model.knows_all_adapters):
            self._model = replace(self._model, adapters=adapters, knows_all_adapters=is_whole)
        return self._model

    async def generate(
        self, job: Job, ctx: RequestContext, *, streamed: bool = True
    ) -> AsyncGenerator[Event, None]:
        """Runs a job and yields its events. Closing the generator cancels it in every service."""
        job = replace(job, prompt=self._labelled(_salted(job.prompt, ctx)))
        prompt, decoder = job.prompt, self.longest_context()
        limit = 0 if job.clamp_max_tokens else job.sampling.max_tokens or 0
        answer_tokens = max(1, limit, job.sampling.min_tokens)
        ctx.ignored = job.ignored
        async with self._media(prompt, decoder, ctx) as media:
            layouts = await media.plan()
            tokens = await self._tokenize(prompt, layouts, decoder.max_model_len, ctx)
            check_fit(prompt, tokens, answer_tokens, decoder.max_model_len)
            await media.cut()
            num_tokens = len(tokens.token_ids)
            needs = (job.model, decoder, media.affinity)
            ranked = partial(self._ranked, self._decoders, *needs, num_tokens + answer_tokens)
            if not ranked() and self._is_adapter(job.model):
                raise Unavailable(f"No decoder that is ready has the adapter {job.model}.")
            prefillers = None
            if self._prefillers and num_tokens > self._model.options.max_decoder_prefill_tokens:
                best = partial(self._ranked, self._prefillers, *needs, num_tokens + 1)
                prefillers = Prefillers(self._prefillers, best)
            generation = Generation(self.model, job, tokens, media, ctx, streamed, prefillers)
            async with aclosing(generation.events(self._decoders, ranked)) as events:
                async for event in events:
                    yield event

    async def run(self, job: Job, ctx: RequestContext) -> Result:
        """Runs a job to its result."""
        async with aclosing(self.generate(job, ctx, streamed=False)) as events:
            async for event in events:
                if isinstance(event, Finished):
                    result = event.result
        return result

    async def pool(self, job: PoolJob, ctx: RequestContext) -> Rows:
        """Embeds or scores one input."""
        decoder = self.longest_context()
        context = decoder.max_model_len
        room = budget = job.truncate_to and min(job.truncate_to, context)

        async def write() -> tuple[Prompt, int]:
            prompt, num_text_tokens = await in_thread_if(job.is_long, job.write, budget)
            return _salted(prompt, ctx), num_text_tokens

        prompt, num_text_tokens = await write()
        async with self._media(prompt, decoder, ctx) as media:
            layouts = await media.plan()
            tokens = await self._tokenize(prompt, layouts, context, ctx)
            # Only the client's texts are cut, so the template and the media stay whole.
            while room and 0 < (excess := len(tokens.token_ids) - room) < num_text_tokens:
                budget = num_text_tokens - excess
                prompt, num_text_tokens = await write()
                tokens = await self._tokenize(prompt, layouts, context, ctx)
            check_pooling_fit(prompt, tokens, room or context)
            await media.cut()
            began = time.perf_counter()
            start = start_message(self._model, job.model, prompt, tokens, media, ctx)
            start.pooling.CopyFrom(job.options)
            if tokens.second_start is not None:
                start.pooling.second_start = tokens.second_start
            needs = (job.model, decoder, media.affinity, len(tokens.token_ids))
            rows = await self._decoders.call(
                partial(self._ranked, self._decoders, *needs),
                partial(pool_on, start=start, media=media, ctx=ctx),
            )
            media.note_prefilled(began, None)
        return rows

    async def token_ids(self, prompt: Prompt, ctx: RequestContext) -> list[int]:
        """The prompt's tokens, from files' headers alone: nothing is decoded or encoded."""
        layouts, context = await self.layouts(prompt, ctx), self.longest_context().max_model_len
        return (await self._tokenize(self._labelled(prompt), layouts, context, ctx)).token_ids

    async def layouts(self, prompt: Prompt, ctx: RequestContext) -> list[Layout]:
        """Those of the prompt's media, likewise."""
        prompt = self._labelled(_salted(prompt, ctx))
        async with self._media(prompt, self.longest_context(), ctx) as media:
            return await media.plan()

    def check_ready(self) -> None:
        """Raises Unavailable unless a decoder is ready and a preprocessor has been. Losing the
        preprocessors later does not count, since text can be served without them."""
        self.decoder_description()
        if self._model.family.takes_media and not self._preprocessors.has_been_ready:
            raise self._preprocessors.unavailable()

    @property
    def has_decoder(self) -> bool:
        return bool(self._decoders.ready())

    @property
    def is_ready(self) -> bool:
        """Whether it can serve every kind of request now."""
        lacks_media = self._model.family.takes_media and not self._preprocessors.ready()
        return self.has_decoder and not lacks_media

    def has_left_commit(self, commit: str) -> bool:
        """Whether decoders have this model, but none at this commit any more."""
        up = [peer.description for peer in self._decoders.peers() if peer.state != "down"]
        commits = {d.commit for d in up if d.model == self._model.options.model}
        return bool(commits) and commit not in commits

    @property
    def task(self) -> str | None:
        """ "generate", or a pooling model's task. None while no decoder is ready."""
        ready = self._decoders.ready()
        return (ready[0].description.pooling.task or "generate") if ready else None

    def decoder_description(self) -> DescribeResponse:
        """Describes the decoder with the shortest context, whose limits hold for them all."""
        return self._by_context()[0]

    async def encoder_device(self) -> str | None:
        """Asks a preprocessor for its encoders' device. Its stored description may predate them."""
        if ready := self._preprocessors.ready():
            with suppress(AioRpcError):
                return (await ready[0].describe()).encoder_device or None
        return None

    def _labelled(self, prompt: Prompt) -> Prompt:
        labels = prompt.media and self._model.labels_pages and self.task == "generate"
        return with_page_numbers(prompt, self._model.template) if labels else prompt

    def _media(
        self, prompt: Prompt, decoder: DescribeResponse, ctx: RequestContext
    ) -> RequestMedia:
        is_fast = self._model.options.resizer == "fast"
        return RequestMedia(self._preprocessors, prompt, decoder, ctx, fast_resize=is_fast)

    def longest_context(self) -> DescribeResponse:
        return self._by_context()[-1]

    def _by_context(self) -> list[DescribeResponse]:
        """The ready decoders' descriptions, shortest context first. Context lengths can differ, as
        during an upgrade."""
        if not (ready := self._decoders.ready()):
            raise self._decoders.unavailable()
        return sorted((peer.description for peer in ready), key=lambda d: d.max_model_len)

    async def _tokenize(
        self, prompt: Prompt, layouts: Sequence[Layout], context: int, ctx: RequestContext
    ) -> PromptTokens:
        names = {file_id: file.filename for file_id, file in ctx.files.found.items()}
        prompt, layouts = with_documents(prompt, layouts, self._model.template, names)
        counts = Counter[str]()
        for item, layout in zip(prompt.media, layouts, strict=True):  # pages count one by one
            counts["image" if item.kind == "document" else item.kind] += len(layout.units)
        self._model.family.media.check_count("image", counts["image"])
        self._model.family.media.check_mix(+counts)
        size = len(prompt.content) + len(prompt.second or "")
        size += sum(len(text) for item in layouts for text in item.texts)
        arguments = (prompt, layouts, self.model.tokenizer, self.model.family.chat, context)
        return await in_thread_if(size > LONG_PROMPT_CHARS, tokenize, *arguments)

    def _is_adapter(self, name: str) -> bool:
        return bool(name) and name not in self._model.names

    def _ranked(
        self, pool: Pool, name: str, like: DescribeResponse, affinity: bytes, num_tokens: int
    ) -> list[Peer]:
        """The engines with the name's adapter and room for the tokens. First the one that holds the
        conversation's prefix, unless it is far the busiest or the slowest."""
        peers = [peer for peer in pool.ready() if peer.description.max_model_len >= num_tokens]
        peers = [peer for peer in peers if peer.description.fingerprint == like.fingerprint]
        if self._is_adapter(name):
            peers = [peer for peer in peers if name in peer.description.adapters]
        if len(peers) < 2:
            return peers
        limit = crowded_above([peer.calls.count for peer in peers])
        return slow_last(
            sorted(by_affinity(peers, affinity), key=lambda peer: peer.calls.count > limit)
        )


def _salted(prompt: Prompt, ctx: RequestContext) -> Prompt:
    """Mixes the tenant into the cache salt, which keeps tenants apart in every cache."""
    return replace(prompt, cache_salt=ctx.tenant.salt(prompt.cache_salt))
