"""One prompt's way through a decoder: check, admit, and generate as its units are staged.

A prompt's first choice is prefilled alone, and the others then find it in the prefix cache.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any

from chiasm.decoder.chunks import chunk_delay_s
from chiasm.decoder.cluster.ranks import Ranks
from chiasm.decoder.cluster.remote_prefill import Outputs, RemotePrefill
from chiasm.decoder.engine.engine import Engine
from chiasm.decoder.engine.prompts import engine_prompt
from chiasm.decoder.grammar.translator import Translator
from chiasm.decoder.model import EngineModel
from chiasm.decoder.settings import DecoderSettings
from chiasm.decoder.staging.engine_link import WRITTEN
from chiasm.decoder.staging.gateway_stream import GatewayStream, Stream
from chiasm.decoder.staging.spans import PromptUnit, checked_units
from chiasm.decoder.staging.stager import RequestUnits, Stager
from chiasm.runtime.budget import CAPACITY, USED, Budget, Lease
from chiasm.runtime.concurrency import gather, in_background, in_thread_if_large
from chiasm.runtime.errors import InvalidRequest, TooLarge
from chiasm.runtime.tenancy import FairOrder, current_tenant
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.peer_pb2 import DescribeResponse

CHOICE_COST = 256  # in the engine's queue, a choice counts as this many tokens of a prompt
SUBMIT_INTERVAL_S = 0.001  # between a call's choices
# A prefiller keeps its KV blocks for a decoder to read.
KEEP_BLOCKS = {"kv_transfer_params": {"do_remote_decode": True}}
MAX_NAMED, MAX_NAME_CHARS = 256, 256  # limits on the unenforced keywords in a reply


class DecoderService:
    def __init__(
        self,
        model: EngineModel,
        description: DescribeResponse,
        engine: Engine,
        stager: Stager,
        options: DecoderSettings,
    ) -> None:
        self._family, self._parsers = model.family, model.parsers
        self._description = description
        self._engine = engine
        self._stager = stager
        self._options = options
        self._translator = Translator()
        self._order = FairOrder()
        self.remote_prefill = RemotePrefill()
        self._ranks = Ranks(engine.num_ranks)
        self._sequences = Budget(options.max_sequences, "max-sequences")
        self._prefill_tokens = Budget(options.max_prefill_tokens, "max-prefill-tokens")
        # The engine's scheduler keeps to this budget, so here it is only reported.
        CAPACITY.labels("max-embedding-bytes").set(options.max_embedding_bytes)
        USED.labels("max-embedding-bytes").set_function(lambda: stager.area.num_bytes)

    async def handle(self, stream: Stream) -> None:
        start = (await stream.read("start")).start
        units = checked_units(start, self._family, self._description)
        self._check_fit(start, units.values())
        if start.adapter and start.adapter not in self._description.adapters:
            raise InvalidRequest(f"This decoder has no adapter {start.adapter[:100]!r}.", "model")
        self._check_role(start)
        num_choices = max(1, start.num_choices)
        self._check_resumed(start)
        self._prefill_tokens.check(len(start.token_ids))
        async with AsyncExitStack() as held:
            held.enter_context(self._sequences.take(len(start.resumed) or num_choices))
            prefill = held.enter_context(self._prefill_tokens.take(len(start.token_ids)))
            lark = await self._grammar(stream, start.sampling.structural_tag)
            area = self._stager.area
            gateway = GatewayStream(stream, area, num_choices, self._options.embedding_timeout)
            call = RequestUnits(list(units.values()), gateway, area)
            if units:
                await held.enter_async_context(self._stager.offering(call))
            if units or num_choices > 1 or start.max_uncached_tokens:
                await held.enter_async_context(in_background(gateway.run()))
            size = len(start.token_ids) * 16
            prompt = await in_thread_if_large(size, engine_prompt, start, units, self._family)
            if self._engine.pooling:
                await self._pool(stream, start, prompt, call.id)
            else:
                await self._generate(stream, start, prompt, call.id, gateway, prefill, lark)

    async def _pool(
        self, stream: Stream, start: pb.GenerateStart, prompt: Any, call_id: str
    ) -> None:
        place = self._order.place(current_tenant.get(), len(start.token_ids))
        parts = await self._engine.pool(prompt, start.pooling, call_id, start.adapter, round(place))
        self._order.note_begun(place)
        for part in parts:
            await stream.write(pb.GenerateResponse(pooled=part))

    async def _grammar(self, stream: Stream, tag: str) -> str:
        """The structural tag as a Lark grammar. Empty if there is no tag."""
        if not tag:
            return ""
        grammar = await self._translator.translate(tag)
        if grammar.unenforced:
            keywords = [keyword[:MAX_NAME_CHARS] for keyword in grammar.unenforced[:MAX_NAMED]]
            await stream.write(pb.GenerateResponse(unenforced=pb.Unenforced(keywords=keywords)))
        return grammar.lark

    async def _generate(
        self,
        stream: Stream,
        start: pb.GenerateStart,
        prompt: Any,
        call_id: str,
        gateway: GatewayStream,
        prefill: Lease,
        lark: str,
    ) -> None:
        written = {progress.choice: progress.token_ids[:] for progress in start.resumed}
        choices = list(written or range(max(1, start.num_choices)))
        cost = len(start.token_ids) + CHOICE_COST * len(choices)
        place = self._order.place(current_tenant.get(), cost)
        prefilled, one_at_a_time = asyncio.Event(), asyncio.Lock()

        def submit(choice: int, extra: dict[str, Any]) -> Outputs:
            how = (start.adapter, lark, round(place), rank, extra or None)
            return self._engine.generate(prompt, start.sampling, call_id, choice, *how)

        async def generate(choice: int) -> None:
            parser = None
            if start.parser_json and self._parsers:
                parser = await asyncio.to_thread(
                    self._parsers.for_answer, start.parser_json, start.token_ids
                )
                if written:
                    await asyncio.to_thread(parser.annotate, pb.Tokens(token_ids=written[choice]))
            # Later choices reuse the first one's prefill.
            if choice != choices[0] and self._engine.has_prefix_cache:
                await prefilled.wait()
            if choice != choices[0]:
                async with one_at_a_time:  # submitting a long prompt takes the loop milliseconds
                    await asyncio.sleep(SUBMIT_INTERVAL_S)
            if written:
                outputs = submit(choice, {WRITTEN: written[choice]})
            elif start.max_uncached_tokens and not choice:
                limit = start.max_uncached_tokens
                outputs = self.remote_prefill.outputs(
                    partial(submit, choice), call_id, gateway, limit
                )
            else:
                outputs = submit(choice, KEEP_BLOCKS if start.prefill_only else {})
            async with aclosing(outputs):
                async for tokens in outputs:
                    if not prefilled.is_set():
                        prefilled.set()
                        prefill.release()
                        self._order.note_begun(place)
                    if tokens.HasField("transfer"):
                        tokens.transfer.deadline = time.time() + self._options.transfer_timeout
                        tokens.transfer.num_cached_tokens = tokens.num_cached_tokens
                    if choice in gateway.stopped_choices:
                        return
                    if parser:
                        parser.annotate(tokens)
                    await stream.write(pb.GenerateResponse(tokens=tokens))
                    delay_s = chunk_delay_s(self._sequences.used, self._options.max_chunk_delay)
                    if delay_s and not tokens.finish_reason:
                        await asyncio.sleep(delay_s)

        with self._ranks.taking(start.affinity, len(choices)) as rank:
            await gather(map(generate, choices))

    def _check_resumed(self, start: pb.GenerateStart) -> None:
        """vLLM checks only the prompt, and a mistake in these tokens would kill the engine."""
        room = self._engine.max_model_len - len(start.token_ids)
        room = min(room, start.sampling.max_tokens or room)
        for progress in start.resumed:
            tokens = progress.token_ids
            if len(tokens) >= room or max(tokens, default=0) >= self._family.vocab_size:
                raise InvalidRequest("A resumed choice has no room left, or an unknown token.")

    def _check_role(self, start: pb.GenerateStart) -> None:
        if start.HasField("pooling") != bool(self._engine.pooling):
            raise InvalidRequest("A pooling model takes calls with pooling, and others without.")
        if start.prefill_only != (self._options.role == "prefill"):
            raise InvalidRequest("A prefiller takes calls with prefill_only, and a decoder others.")
        if start.prefill_only and (start.num_choices > 1 or start.sampling.max_tokens != 1):
            raise InvalidRequest("prefill_only needs one choice of one token.")
        if start.max_uncached_tokens and not self._description.takes_transfers:
            raise InvalidRequest("max_uncached_tokens needs a decoder with --role decode.")

    def _check_fit(self, start: pb.GenerateStart, units: Iterable[PromptUnit]) -> None:
        longest = max((span.splice.length for span in start.spans), default=0)
        if longest > self._engine.max_span_tokens:
            raise TooLarge(
                f"This model reads an item in one step, and one has {longest:,} tokens, where "
                f"--max-num-batched-tokens allows {self._engine.max_span_tokens:,}."
            )
        sizes = [unit.spec.num_bytes for unit in units]
        if self._engine.has_chunked_prefill:
            needed, what = max(sizes, default=0), "One of this request's embeddings needs"
        else:
            needed, what = sum(sizes), "This engine reads a prompt whole, and its embeddings need"
        if needed > self._engine.staging_capacity:
            raise TooLarge(
                f"{what} {needed:,} of the {self._engine.staging_capacity:,} bytes "
                "that --max-embedding-bytes allows."
            )
