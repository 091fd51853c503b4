"""vLLM's async engine, behind the decoder's contract."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from typing import Any

import torch
from vllm import AsyncEngineArgs, ModelRegistry, SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs.engine import mm_input, tokens_input
from vllm.multimodal.inputs import (
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    MultiModalSharedField,
    PlaceholderRange,
)
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from chiasm.decoder.engine_args import AS_A_SERVER
from chiasm.decoder.plugin import ARCHITECTURE
from chiasm.decoder.vllm_model import ChiasmLanguageModel
from chiasm.errors import InvalidRequest, RequestError, StartupError, Unavailable
from chiasm.units import Embedding
from chiasm.v1 import decoder_pb2 as pb

# The modality whose items vLLM splices into the prompt as they are.
PASS_THROUGH = "prompt_embeds"
# vLLM merges the outputs that a slow reader has not taken; this keeps each message small.
MAX_TOKENS_PER_MESSAGE = 512
FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}


class Engine:
    def __init__(self, args: AsyncEngineArgs) -> None:
        """Blocks until the model is loaded."""
        # Given only its name, vLLM would start a whole process just to inspect the class.
        ModelRegistry.register_model(ARCHITECTURE, ChiasmLanguageModel)
        try:
            self._llm = AsyncLLM.from_engine_args(args, usage_context=AS_A_SERVER)
        except (ValueError, RuntimeError, VLLMClientError) as error:
            reason = " ".join(str(error).split())[:500]
            raise StartupError(f"vLLM did not start: {reason}") from None
        config = self._llm.vllm_config
        self.max_model_len: int = config.model_config.max_model_len
        # This process, the engine core and each worker hold a request's embeddings until it ends.
        self.embedding_copies: int = config.parallel_config.world_size + 2

    async def warm_up(self) -> None:
        config = self._llm.vllm_config
        if (
            config.device_config.device_type == "cpu"
            and config.parallel_config.pipeline_parallel_size > 1
        ):
            # Later stages allocate their input buffers in the warm-up, which eager mode skips.
            await self._llm.collective_rpc("execute_dummy_batch")

    async def generate(
        self, start: pb.GenerateStart, embeddings: Mapping[bytes, Embedding]
    ) -> AsyncGenerator[pb.Tokens, None]:
        """The spans must have been checked: a wrong shape kills the engine."""
        try:
            prompt, params = _prompt(start, embeddings), _sampling_params(start.sampling)
            async with aclosing(self._llm.generate(prompt, params, uuid.uuid4().hex)) as outputs:
                async for output in outputs:
                    for tokens in _messages(output, start.sampling.top_logprobs):
                        yield tokens
        except VLLMClientError as error:
            raise InvalidRequest(str(error)) from None
        except EngineDeadError:
            raise Unavailable("The decoder's engine has died.") from None

    async def watch(self) -> None:
        """Raises when the engine dies."""
        while not self._llm.errored:  # noqa: ASYNC110 - vLLM has no event for it
            await asyncio.sleep(0.25)
        raise StartupError("the vLLM engine has died")

    def close(self) -> None:
        self._llm.shutdown()


def as_tensor(embedding: Embedding) -> torch.Tensor:
    spec = embedding.spec
    flat = torch.frombuffer(embedding.data, dtype=getattr(torch, spec.dtype))
    return flat.view(spec.num_rows, spec.width)


def _prompt(start: pb.GenerateStart, embeddings: Mapping[bytes, Embedding]) -> Any:
    token_ids, salt = list(start.token_ids), start.cache_salt or None
    if not start.spans:
        return tokens_input(token_ids, cache_salt=salt)
    field = MultiModalSharedField(batch_size=1)
    items = {
        key: MultiModalKwargsItem({"embedding": MultiModalFieldElem(as_tensor(embedding), field)})
        for key, embedding in embeddings.items()
    }
    return mm_input(
        token_ids,
        MultiModalKwargsItems({PASS_THROUGH: [items[span.unit_key] for span in start.spans]}),
        # The prefix cache knows a span by this. vLLM answers nothing to a known name with
        # another length, so the length is part of the name.
        {PASS_THROUGH: [f"{span.unit_key.hex()}-{span.num_rows}" for span in start.spans]},
        {PASS_THROUGH: [PlaceholderRange(span.offset, span.num_rows) for span in start.spans]},
        cache_salt=salt,
    )


def _sampling_params(sampling: pb.Sampling) -> SamplingParams:
    def given(name: str, default: Any = None) -> Any:
        return getattr(sampling, name) if sampling.HasField(name) else default  # type: ignore[arg-type]

    tag = sampling.structural_tag
    return SamplingParams(
        max_tokens=given("max_tokens"),
        min_tokens=sampling.min_tokens,
        temperature=given("temperature", 1.0),
        top_p=given("top_p", 1.0),
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=given("repetition_penalty", 1.0),
        seed=given("seed"),
        logit_bias=dict(sampling.logit_bias) or None,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=sampling.ignore_eos,
        logprobs=given("top_logprobs"),
        structured_outputs=StructuredOutputsParams(structural_tag=tag) if tag else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _messages(output: Any, num_alternatives: int) -> Iterator[pb.Tokens]:
    (sequence,) = output.outputs
    if sequence.finish_reason == "abort":
        raise Unavailable("The decoder's engine aborted the request.")
    if sequence.finish_reason not in FINISH_REASONS:
        raise RequestError(f"The decoder's engine ended with {sequence.finish_reason}.")
    token_ids = sequence.token_ids
    for first in range(0, max(1, len(token_ids)), MAX_TOKENS_PER_MESSAGE):
        end = first + MAX_TOKENS_PER_MESSAGE
        message = pb.Tokens(
            token_ids=token_ids[first:end], num_cached_tokens=output.num_cached_tokens
        )
        for token_id, scores in zip(message.token_ids, (sequence.logprobs or [])[first:end]):  # noqa: B905
            likeliest = sorted(scores, key=lambda other: scores[other].rank)[:num_alternatives]
            message.logprobs.add(
                logprob=scores[token_id].logprob,
                top_token_ids=likeliest,
                top_logprobs=[scores[other].logprob for other in likeliest],
            )
        if end >= len(token_ids):
            message.finish_reason = FINISH_REASONS[sequence.finish_reason]
        yield message
