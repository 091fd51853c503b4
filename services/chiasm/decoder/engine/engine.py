"""vLLM's async engine, behind the decoder's contract."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import psutil
from vllm import AsyncEngineArgs, SamplingParams
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.exceptions import VLLMClientError
from vllm.inputs.engine import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from chiasm.decoder.cluster.nodes import num_local_ranks
from chiasm.decoder.engine.arguments import AS_A_SERVER
from chiasm.decoder.engine.pooling import describe_pooling, pooled_messages, pooling_params
from chiasm.decoder.grammar.lark import refusal
from chiasm.decoder.plugin import notes
from chiasm.decoder.plugin.connector import StagingSettings
from chiasm.decoder.staging.engine_link import GRAMMAR_BACKEND, TENANT, WRITTEN
from chiasm.models.adapters import Adapter
from chiasm.runtime.concurrency import first_of
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import InvalidRequest, RequestError, StartupError, Unavailable
from chiasm.runtime.tenancy import current_tenant
from chiasm.runtime.watchdog import unless_stalled
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.peer_pb2 import PoolingModel

log = logging.getLogger(__name__)

ASK_INTERVAL_S = 1  # between liveness probes of the engine
SEED_RANGE = 2**63
# vLLM merges the outputs that a slow reader has not taken; this keeps each message small.
MAX_TOKENS_PER_MESSAGE = 512
FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}


class Engine:
    def __init__(self, args: AsyncEngineArgs, adapters: Sequence[Adapter] = ()) -> None:
        """Blocks until the model is loaded."""
        # The prefix cache keeps adapters' blocks apart by these names.
        self._adapters = {
            adapter.name: LoRARequest(adapter.name, number, str(adapter.folder))
            for number, adapter in enumerate(adapters, 1)
        }
        try:
            self._llm = AsyncLLM.from_engine_args(args, usage_context=AS_A_SERVER)
        except (ValueError, RuntimeError, VLLMClientError) as error:
            reason = (
                notes.read(Path(args.model), notes.PROBLEM) or " ".join(str(error).split())[:500]
            )
            raise StartupError(f"vLLM did not start: {reason}") from None
        self._processes = psutil.Process().children(recursive=True)
        # Turn off vLLM's grammar validation, which would repeat the service's on the event loop.
        self._llm.input_processor.structured_outputs_config = None
        config = self._llm.vllm_config
        self.max_model_len: int = config.model_config.max_model_len
        self.has_chunked_prefill: bool = config.scheduler_config.enable_chunked_prefill
        self.has_prefix_cache: bool = config.cache_config.enable_prefix_caching
        # Where an image's tokens attend both ways, a step holds all of them or none.
        whole = config.scheduler_config.disable_chunked_mm_input
        self.max_span_tokens: int = (
            config.scheduler_config.max_num_batched_tokens if whole else self.max_model_len
        )
        self.num_ranks = num_local_ranks(args)
        self._has_remote_ranks = self.num_ranks < args.data_parallel_size
        # Logged to explain a compile cache miss. It covers all of vLLM's cache key except the
        # source of vLLM and of the compiler.
        key = digest(*compute_env_and_config_hashes(config)[:2])
        log.info("the engine's compile key is %s", key.hex()[:10])
        self.staging_capacity = StagingSettings.of(config).capacity
        self.pooling: PoolingModel | None = None

    async def warm_up(self) -> None:
        if self._llm.model_config.runner_type == "pooling":
            tasks = await self._llm.get_supported_tasks()
            self.pooling = describe_pooling(self._llm.model_config, tasks)
        # Load the adapters now: one that failed to load during a request would kill the engine.
        for name, adapter in self._adapters.items():
            try:
                await self._llm.add_lora(adapter)
            except Exception as error:  # whatever a worker raised
                raise StartupError(f"vLLM did not load the adapter {name}: {error}") from None

    async def try_text(self) -> None:
        """Has the model read a token. One that needs its tower for that dies here."""
        prompt, sampling = tokens_input([0]), pb.Sampling(max_tokens=1, temperature=0)
        try:
            if self.pooling:
                await self.pool(prompt, pb.PoolingOptions(), "start")
            else:
                async for _ in self.generate(prompt, sampling, "start", 0):
                    pass
        except RequestError:
            raise StartupError(
                "the language model does not run without its tower; see the log"
            ) from None

    async def generate(
        self,
        prompt: Any,
        sampling: pb.Sampling,
        call_id: str,
        choice: int,
        adapter: str = "",
        lark: str = "",
        place: int = 0,
        rank: int | None = None,
        extra: dict[str, Any] | None = None,
    ) -> AsyncGenerator[pb.Tokens, None]:
        """Streams one choice's tokens.

        The engine claims the prompt's units under `call_id`, as it reaches them. `lark` is the
        translation of the sampling's structural tag, if it has one. `place` is the priority:
        waiting requests with a lower one begin first.
        """
        try:
            params, request_id = _sampling_params(sampling, choice), f"{call_id}-{choice}"
            params.extra_args = {TENANT: astuple(current_tenant.get())} | (extra or {})
            if lark:
                params.structured_outputs = _grammar(lark, params.extra_args.get(WRITTEN, []))
            lora = self._adapters[adapter] if adapter else None
            outputs = self._llm.generate(
                prompt,
                params,
                request_id,
                lora_request=lora,
                priority=place,
                data_parallel_rank=rank,
            )
            async with aclosing(outputs):
                async for output in outputs:
                    if lark and output.outputs[0].finish_reason == "error":
                        raise refusal("The schema is too complex to follow through this answer")
                    for tokens in _messages(output, sampling.top_logprobs, choice):
                        yield tokens
        except VLLMClientError as error:
            raise InvalidRequest(str(error)) from None
        except EngineDeadError:
            raise Unavailable("The decoder's engine has died.") from None

    async def pool(
        self,
        prompt: Any,
        options: pb.PoolingOptions,
        call_id: str,
        adapter: str = "",
        place: int = 0,
    ) -> Iterator[pb.Pooled]:
        """Embeds or scores a prompt. The other arguments are as for `generate`."""
        assert self.pooling
        takes_types = "token_type_ids" in self._llm.get_tokenizer().model_input_names
        num_tokens = len(prompt["prompt_token_ids"])
        params = pooling_params(self.pooling.task, options, num_tokens, takes_types=takes_types)
        params.extra_kwargs |= {TENANT: astuple(current_tenant.get())}
        lora = self._adapters[adapter] if adapter else None
        try:
            outputs = self._llm.encode(prompt, params, f"{call_id}-0", lora, priority=place)
            async with aclosing(outputs):
                *_, last = [output async for output in outputs]
        except VLLMClientError as error:
            raise InvalidRequest(str(error)) from None
        except EngineDeadError:
            raise Unavailable("The decoder's engine has died.") from None
        return pooled_messages(last)

    async def watch(self, stall_timeout_s: float = 30) -> None:
        """Raises when the engine dies or hangs. A live engine answers a probe between steps."""
        on_gpu = self._llm.vllm_config.device_config.device_type != "cpu"
        limits = (self._processes, stall_timeout_s, on_gpu)
        try:
            while not self._llm.errored:
                await first_of(self._until_dead(), self._probe(*limits))
        except StartupError:
            for process in self._processes:  # so that its requests fail over at once
                with suppress(psutil.Error):
                    process.kill()
            raise
        raise StartupError("the vLLM engine has died")

    async def until_all_idle(self) -> None:
        """Waits until no rank has requests, since those on other nodes use this one's experts."""
        while self._has_remote_ranks and self._llm.engine_core.dp_engines_running():  # noqa: ASYNC110
            await asyncio.sleep(0.25)

    async def _until_dead(self) -> None:
        while not self._llm.errored:  # noqa: ASYNC110 - vLLM has no event for it
            await asyncio.sleep(0.25)

    async def _probe(self, *limits: Any) -> None:
        await asyncio.sleep(ASK_INTERVAL_S)
        with suppress(EngineDeadError):
            await unless_stalled(self._llm.is_sleeping(), "the vLLM engine", *limits)

    def close(self) -> None:
        self._llm.shutdown()


def _sampling_params(sampling: pb.Sampling, choice: int) -> SamplingParams:
    def given(name: str, default: Any = None) -> Any:
        return getattr(sampling, name) if sampling.HasField(name) else default  # type: ignore[arg-type]

    seed = given("seed")
    if choice and seed is not None:  # one seed would make all choices the same
        seed = (seed + choice) % SEED_RANGE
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
        seed=seed,
        logit_bias=dict(sampling.logit_bias) or None,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=sampling.ignore_eos,
        logprobs=given("top_logprobs"),
        thinking_token_budget=given("thinking_token_budget"),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _grammar(lark: str, written: list[int]) -> StructuredOutputsParams:
    grammar = StructuredOutputsParams(grammar=json.dumps([lark, written]))
    grammar._backend = GRAMMAR_BACKEND  # vLLM's validation, which is off, would name one
    return grammar


def _messages(output: Any, num_alternatives: int, choice: int) -> Iterator[pb.Tokens]:
    (sequence,) = output.outputs
    if sequence.finish_reason == "abort":
        raise Unavailable("The decoder's engine aborted the request.")
    if sequence.finish_reason not in FINISH_REASONS:
        raise RequestError(f"The decoder's engine ended with {sequence.finish_reason}.")
    token_ids = sequence.token_ids
    for first in range(0, max(1, len(token_ids)), MAX_TOKENS_PER_MESSAGE):
        end = first + MAX_TOKENS_PER_MESSAGE
        message = pb.Tokens(
            token_ids=token_ids[first:end],
            num_cached_tokens=output.num_cached_tokens,
            choice=choice,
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
        if stats := output.metrics:
            message.prefill_seconds = stats.first_token_ts - stats.scheduled_ts
        if output.kv_transfer_params:
            message.transfer.params_json = json.dumps(output.kv_transfer_params)
        yield message
