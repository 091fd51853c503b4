"""One sequence's way through a decoder: check, admit, gather embeddings, generate."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from typing import TypeAlias

from prometheus_client import Counter

from chiasm.budget import Budget
from chiasm.cache.store import CacheStore
from chiasm.concurrency import off_loop
from chiasm.decoder.engine import Engine, as_tensor
from chiasm.decoder.grammar import check_grammar
from chiasm.decoder.settings import DecoderOptions
from chiasm.errors import InvalidRequest, RequestError, Unavailable
from chiasm.models.family import Family
from chiasm.rpc import wire
from chiasm.rpc.streams import ServerStream
from chiasm.units import Embedding, TensorSpec
from chiasm.v1 import decoder_pb2 as pb
from chiasm.v1.common_pb2 import TensorChunk
from chiasm.v1.peer_pb2 import DescribeResponse

SPANS = Counter(
    "chiasm_decoder_units",
    "Distinct units in prompts, by origin: cache, inline, or repaired after an eviction.",
    ["origin"],
)

Stream: TypeAlias = ServerStream[pb.GenerateRequest, pb.GenerateResponse]


class DecoderService:
    def __init__(
        self,
        family: Family,
        description: DescribeResponse,
        engine: Engine,
        store: CacheStore,
        options: DecoderOptions,
    ) -> None:
        self._family = family
        self._description = description
        self._engine = engine
        self._store = store
        self._sequences = Budget(options.max_sequences, "max-sequences")
        self._prefill_tokens = Budget(options.max_prefill_tokens, "max-prefill-tokens")
        self._embedding_bytes = Budget(options.max_embedding_bytes, "max-embedding-bytes")

    async def handle(self, stream: Stream) -> None:
        start = (await stream.read("start")).start
        specs = self._checked_specs(start)
        span_bytes = sum(specs[span.unit_key].num_bytes for span in start.spans)
        with (
            self._sequences.take(1),
            self._prefill_tokens.take(len(start.token_ids)) as prefill,
            self._embedding_bytes.take(span_bytes * self._engine.embedding_copies),
        ):
            if start.sampling.structural_tag:
                await asyncio.to_thread(check_grammar, start.sampling.structural_tag)
            embeddings = await self._gather(stream, start, specs) if specs else {}
            async with aclosing(self._engine.generate(start, embeddings)) as outputs:
                async for tokens in outputs:
                    if prefill.amount:
                        prefill.release()
                    await stream.write(pb.GenerateResponse(tokens=tokens))

    def _checked_specs(self, start: pb.GenerateStart) -> dict[bytes, TensorSpec]:
        """Each distinct unit's shape. vLLM trusts spans, so nothing unsound may pass."""
        if start.spans and start.fingerprint != self._description.fingerprint:
            raise Unavailable("This decoder has another fingerprint.", code="fingerprint_mismatch")
        specs: dict[bytes, TensorSpec] = {}
        free_from = 0
        for span in start.spans:
            spec = TensorSpec(span.num_rows, self._family.embedding_width, self._description.dtype)
            if not 0 < span.num_rows <= self._family.media.max_unit_rows:
                raise InvalidRequest(f"This model has no unit of {span.num_rows} rows.")
            if not free_from <= span.offset <= len(start.token_ids) - span.num_rows:
                raise InvalidRequest("Spans must lie in the prompt, in order, without overlap.")
            if specs.setdefault(span.unit_key, spec) != spec:
                raise InvalidRequest("Two spans with one key differ in length.")
            free_from = span.offset + span.num_rows
        return specs

    async def _gather(
        self, stream: Stream, start: pb.GenerateStart, specs: Mapping[bytes, TensorSpec]
    ) -> dict[bytes, Embedding]:
        """Takes what the cache has and holds on to it, then asks the caller for the rest."""
        inline = {span.unit_key for span in start.spans if span.inline}
        embeddings = await self._store.get_units({k: specs[k] for k in specs if k not in inline})
        missing = [key for key in specs if key not in embeddings]
        SPANS.labels("cache").inc(len(embeddings))
        SPANS.labels("inline").inc(len(inline))
        SPANS.labels("repaired").inc(len(missing) - len(inline))

        async def read_chunk() -> TensorChunk:
            return (await stream.read("tensor")).tensor

        if missing:
            await stream.write(pb.GenerateResponse(missing=pb.Missing(unit_keys=missing)))
        for _ in missing:
            first = await read_chunk()
            key = first.unit_key
            if key not in specs or key in embeddings:
                raise InvalidRequest("An embedding arrived that was not asked for.")
            embeddings[key] = await wire.read_tensor(first, specs[key], read_chunk)
        num_bytes = sum(spec.num_bytes for spec in specs.values())
        if not await off_loop(num_bytes, _all_finite, embeddings):
            raise RequestError("An embedding is not finite.", code="non_finite_embedding")
        return embeddings


def _all_finite(embeddings: Mapping[bytes, Embedding]) -> bool:
    # The extremes show any NaN or infinity, without a temporary the size of the embedding.
    return all(
        extreme.isfinite()
        for embedding in embeddings.values()
        for extreme in as_tensor(embedding).aminmax()
    )
