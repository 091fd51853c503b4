"""vLLM's scheduler, made to read each prompt only as far as its embeddings have been staged.

A prompt that waits for an embedding holds KV cache meanwhile, so such prompts may take at most half
of the batch. An engine without chunked prefill, such as Kimi's on a CPU, needs all of a prompt's
units at once.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.multimodal.utils import get_mm_features_in_window
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from chiasm.decoder.plugin.claims import Claims
from chiasm.decoder.plugin.connector import Load, StagingSettings
from chiasm.decoder.plugin.fairness import FairScheduler, notes_on
from chiasm.decoder.plugin.grammar import Grammars
from chiasm.decoder.plugin.window import Claim, Demand
from chiasm.decoder.staging.engine_link import GRAMMAR_BACKEND, MAX_UNCACHED, WRITTEN
from chiasm.decoder.staging.spans import span_shape

log = init_logger("vllm.chiasm")  # in the engine's process, only vLLM's loggers are set up

# How long the scheduler sleeps when every sequence waits for an embedding; vLLM would spin. It is
# also the longest delay that this adds to a new request.
IDLE_WAIT_S = 0.01


def build_scheduler(*, vllm_config: VllmConfig, **arguments: Any) -> Any:
    """A factory given to vLLM as the scheduler's class, since the base class depends on the final
    configuration."""
    base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    if custom_class := StagingSettings.of(vllm_config).scheduler_cls:
        base = resolve_obj_by_qualname(custom_class)
    log.info("Spans are loaded on demand in %s", base.__name__)
    manager = arguments["structured_output_manager"]  # vLLM has no setting for a backend of ours
    if vllm_config.model_config.runner_type == "generate":
        manager.backends[GRAMMAR_BACKEND] = Grammars(vllm_config, manager.tokenizer)
    return type(base.__name__, (OnDemandScheduler, base), {})(vllm_config=vllm_config, **arguments)


@dataclass(eq=False)
class _Prompt:
    """A request that has spans left to read."""

    request: Request
    claims: list[Claim]  # one for each span
    position: int = 0  # of the next token to compute

    def spans_before(self, end: int) -> range:
        """The indices of the unread spans that begin before `end`."""
        return range(*get_mm_features_in_window(self.request.mm_features, self.position, end))

    def unread_spans(self) -> range:
        return self.spans_before(self.request.num_tokens)

    def offset(self, index: int) -> int:
        return int(self.request.mm_features[index].mm_position.offset)

    @property
    def is_running(self) -> bool:
        return bool(self.request.status == RequestStatus.RUNNING)


class OnDemandScheduler(FairScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = StagingSettings.of(self.vllm_config)
        os.listdir(settings.files_folder)  # if /proc hides it, fail now and not at the first image
        self._value_bytes = self.vllm_config.model_config.dtype.itemsize
        self._claims = Claims(settings.socket_path, settings.capacity)
        self._prompts: dict[str, _Prompt] = {}
        self._chunked: bool = self.scheduler_config.enable_chunked_prefill
        self._last_positions: object = None
        self._num_running_prompts = 0
        self._num_steps_under_way = 0
        self._idle = False
        self.ec_connector.can_go_on = self._can_go_on
        self.ec_connector.load_of = self._load_of

    def add_request(self, request: Request) -> None:
        max_uncached = notes_on(request).get(MAX_UNCACHED)
        num_cached = self.kv_cache_manager.get_num_cached_tokens
        if max_uncached and request.num_tokens - num_cached(request) > max_uncached:
            self._claims.decline(request.request_id)  # its service then aborts it
            return
        if written := notes_on(request).get(WRITTEN):
            # As after a preemption. Penalties and limits tell an answer's tokens from a prompt's.
            request.append_output_token_ids(written)
            request.prefill_stats = None  # which allow no prefix hit beyond the prompt
        self._idle = False
        super().add_request(request)

    def could_begin(self, request: Request) -> bool:
        """Asking also claims its embeddings, which vLLM would not do while its batch is full."""
        if not super().could_begin(request):
            return False
        if not request.mm_features:
            return True
        position = request.num_computed_tokens or self.kv_cache_manager.get_num_cached_tokens(
            request
        )
        num_prompts, can_go_on = self._num_running_prompts, self._can_go_on(request, position)
        self._num_running_prompts = num_prompts  # vLLM will ask again, and that counts
        return can_go_on

    def awaits_encoder(self, request_id: str) -> bool:
        return self._claims.awaits_encoder(request_id)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        # Data-parallel engines step together, so there an idle one must not hold the others up.
        may_wait = self._idle and self.parallel_config.data_parallel_size == 1
        if self._claims.receive(IDLE_WAIT_S if may_wait else 0):
            self._last_positions = None
        output = super().schedule(*args, **kwargs)
        self._num_steps_under_way += bool(output.total_num_scheduled_tokens)
        self._idle = not self._num_steps_under_way
        self._claims.pin(load.claim for load in output.ec_connector_metadata.loads)
        if output.free_encoder_mm_hashes:  # a waiting prompt may have counted on one of these
            self._last_positions = None
        self._update_claims()
        return output

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        self._num_steps_under_way -= bool(scheduler_output.total_num_scheduled_tokens)
        if loads := scheduler_output.ec_connector_metadata.loads:
            self._claims.unpin(load.claim for load in loads)
            self._last_positions = None
            self._update_claims()
        return outputs

    def _try_schedule_encoder_inputs(
        self,
        request: Request,
        num_computed_tokens: int,
        num_new_tokens: int,
        encoder_compute_budget: int,
        shift_computed_tokens: int = 0,
        **options: Any,
    ) -> Any:
        """vLLM's choice of the spans to load in this step, with the step ended at the first gap."""
        schedule_spans = super()._try_schedule_encoder_inputs
        if prompt := self._prompt_at(request, num_computed_tokens):
            # Unchunked prefill needs all spans at once, so keep those that are cached.
            if not self._chunked:
                for index in prompt.unread_spans():
                    self.encoder_cache_manager.check_and_update_cache(request, index)
            end = num_computed_tokens + num_new_tokens + shift_computed_tokens
            if (gap := next(self._gaps(prompt, end), None)) is not None:
                num_new_tokens = self._tokens_before(prompt, gap)
        to_encode, num_new_tokens, budget, to_load, repeated = schedule_spans(
            request,
            num_computed_tokens,
            num_new_tokens,
            encoder_compute_budget,
            shift_computed_tokens,
            **options,
        )
        # Making room for one span may have evicted a later one from the engine's cache.
        if prompt and (gaps := [i for i in to_load if not self._claims.path(prompt.claims[i])]):
            num_new_tokens = min(num_new_tokens, self._tokens_before(prompt, gaps[0]))
            to_load = [index for index in to_load if index < gaps[0]]
            repeated = [index for index in repeated if index < gaps[0]]
        return to_encode, num_new_tokens, budget, to_load, repeated

    def _can_go_on(self, request: Request, position: int) -> bool:
        """Whether the request can compute at least one token. vLLM asks after a request's prefix
        look-up, and at each step while it runs. A step of no tokens must be refused here, or it
        would hold up every request that waits behind."""
        if request.status == RequestStatus.RUNNING:
            position = request.num_computed_tokens
        prompt = self._prompt_at(request, position)
        if prompt is None or (gap := next(self._gaps(prompt, request.num_tokens), None)) is None:
            return True
        if not self._chunked or not self._tokens_before(prompt, gap):
            return False
        if prompt.is_running:
            return True
        # Prompts that will wait for an encoder must leave places in the batch for text.
        if self._num_running_prompts >= max(1, self.max_num_running_reqs // 2):
            return False
        self._num_running_prompts += 1
        return True

    def _load_of(self, request: Request, index: int) -> Load:
        claim = self._prompts[request.request_id].claims[index]
        path = self._claims.path(claim)
        assert path is not None
        return Load(claim, path)

    def _prompt_at(self, request: Request, position: int) -> _Prompt | None:
        """The request's _Prompt, moved to `position`. None if that is past its last span."""
        last = request.mm_features[-1].mm_position
        if position >= last.offset + last.length:
            self._prompts.pop(request.request_id, None)
            return None
        if request.request_id not in self._prompts:
            claims = [
                Claim(
                    request.request_id,
                    f.identifier,
                    math.prod(span_shape(f.identifier)) * self._value_bytes,
                )
                for f in request.mm_features
            ]
            self._prompts[request.request_id] = _Prompt(request, claims)
        prompt = self._prompts[request.request_id]
        prompt.position = position
        return prompt

    def _gaps(self, prompt: _Prompt, end: int) -> Iterator[int]:
        """The unread spans before `end` that are neither staged nor in the engine's own cache."""
        for index in prompt.spans_before(end):
            claim = prompt.claims[index]
            if claim.name not in self.encoder_cache_manager.cached and not self._claims.path(claim):
                yield index

    def _tokens_before(self, prompt: _Prompt, index: int) -> int:
        """How far a step may go without this span. A draft model reads ahead of the step."""
        return max(0, prompt.offset(index) - prompt.position - int(self.num_prefill_lookahead))

    def _update_claims(self) -> None:
        for prompt in list(self._prompts.values()):
            if prompt.request.is_finished():
                del self._prompts[prompt.request.request_id]
            elif prompt.is_running:
                self._prompt_at(prompt.request, prompt.request.num_computed_tokens)
        # Running prompts come first: they hold the KV blocks that the others may be waiting for.
        prompts = sorted(
            self._prompts.values(),
            key=lambda p: (not p.is_running, p.request.priority, p.request.arrival_time),
        )
        self._num_running_prompts = sum(prompt.is_running for prompt in prompts)
        positions = [(prompt, prompt.position) for prompt in prompts]
        if positions != self._last_positions:
            self._last_positions = positions
            self._claims.update(list(map(self._demand, prompts)), self.encoder_cache_manager.cached)

    def _demand(self, prompt: _Prompt) -> Demand:
        unread = prompt.unread_spans()
        ahead = prompt.claims[unread.start :]
        in_engine = self.encoder_cache_manager.cached
        urgent = [claim for claim in ahead if claim.name not in in_engine]
        if self._chunked:
            # What the very next token needs, or else the first span that the prompt will stop at.
            at_hand = prompt.spans_before(prompt.position + 1 + self.num_prefill_lookahead)
            needed = [prompt.claims[i] for i in at_hand if prompt.claims[i].name not in in_engine]
            urgent = needed or urgent[:1]
        return Demand(urgent, ahead)
