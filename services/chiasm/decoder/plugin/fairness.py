"""vLLM's scheduler, made to share its queue and its batch among tenants."""

import time
from bisect import insort
from collections import deque
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any, cast
from weakref import WeakKeyDictionary

from vllm.v1.core.sched.request_queue import SchedulingPolicy, TalliedRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from chiasm.decoder.plugin.pace import Pace
from chiasm.decoder.plugin.shares import Shares
from chiasm.decoder.staging.engine_link import TENANT
from chiasm.runtime.host.cores import cores_are_shared
from chiasm.runtime.tenancy import BATCH_PLACE, TenantShare

# How many sequences may be paused for one request. More would not help if, say, it waits for an
# adapter's slot, and each pause may cost a prefill.
MAX_PAUSES = 16
MAX_TRIED = 8  # waiting requests that are asked in a step whether they could begin


class FairScheduler(Scheduler):
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._num_pauses: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._next_in_line: Request | None = None  # was owed a place, and ready, at the last step
        self._had_tokens_to_spare = True
        self._may_have_batches = self._batches_rest = self._has_rested_in_vain = False
        self._pace = Pace(self.max_num_scheduled_tokens)
        # Each step under way: its start, whether it reads a live prompt, and its batches' tokens.
        self._steps: deque[tuple[float, bool, int]] = deque()

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        self._may_have_batches |= _is_batch(request)
        # Sort by priority here, since vLLM's priority policy would also change whom it preempts.
        if self.policy == SchedulingPolicy.FCFS:
            for queue in (self.waiting, self.async_kv_waiting):
                waiting = queue._queue if isinstance(queue, TalliedRequestQueue) else queue
                if waiting and waiting[-1] is request:
                    insort(waiting, waiting.pop(), key=lambda other: other.priority)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self.waiting or self.kv_holding_waiting:
            self._make_room()
        awaited = self._put_batches_last() if self._may_have_batches else set()
        # Batches rest while a live prompt is read. If it has not moved, it may be waiting for them.
        self._batches_rest = bool(awaited) and not self._has_rested_in_vain
        whole = self.max_num_scheduled_tokens
        if self._may_have_batches and not awaited:
            num_live = sum(not _is_batch(request) for request in self.running)
            paced = (num_live + self._pace.allowed(time.monotonic())) * (1 + self.num_spec_tokens)
            self.max_num_scheduled_tokens = min(whole, paced)
        output = super().schedule(*args, **kwargs)
        self._note_step(output, was_paced=self.max_num_scheduled_tokens < whole)
        self.max_num_scheduled_tokens = whole
        has_moved = not awaited.isdisjoint(output.num_scheduled_tokens)
        # An encoder that shares these cores is at work on it.
        has_moved |= cores_are_shared() and any(map(self.awaits_encoder, awaited))
        self._has_rested_in_vain, self._batches_rest = self._batches_rest and not has_moved, False
        self._had_tokens_to_spare = output.total_num_scheduled_tokens < whole
        return output

    def _note_step(self, output: Any, *, was_paced: bool) -> None:
        num_batch_tokens = 0
        if self._may_have_batches:
            counts = output.num_scheduled_tokens.items()
            num_batch_tokens = sum(n for name, n in counts if _is_batch(self.requests[name]))
        if was_paced and not num_batch_tokens:  # as with a prompt or an image that is read whole
            self._pace.widen()
        if output.total_num_scheduled_tokens:
            new = (self.requests[data.req_id] for data in output.scheduled_new_reqs)
            self._steps.append((time.monotonic(), not all(map(_is_batch, new)), num_batch_tokens))

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            (began, has_live_prompt, num_batch_tokens), now = (
                self._steps.popleft(),
                time.monotonic(),
            )
            if has_live_prompt:
                self._pace.note_live_prompt(now, now - began)
            else:
                self._pace.note_step(now - began, num_batch_tokens)
        return super().update_from_output(scheduler_output, *args, **kwargs)

    def _put_batches_last(self) -> set[str]:
        """vLLM gives a step's tokens to the first sequences, and preempts the last. Returns the ids
        of live requests that wait for their first token."""
        self.running.sort(key=_is_batch)
        front = [*self.running, *self.kv_holding_waiting, *islice(self.waiting, MAX_TRIED)]
        self._may_have_batches = any(map(_is_batch, self.requests.values()))
        return {
            request.request_id
            for request in front
            if request.num_computed_tokens < request.num_prompt_tokens and not _is_batch(request)
        }

    def _ec_transfer_pending(self, request: Request, *args: Any, **kwargs: Any) -> bool:
        """vLLM leaves a request out of a step if this is true."""
        if self._batches_rest and _is_batch(request):
            return True
        return bool(super()._ec_transfer_pending(request, *args, **kwargs))

    def could_begin(self, request: Request) -> bool:
        """Whether a waiting request lacks nothing but room."""
        return bool(self._handle_blocked_waiting_request(request))

    def awaits_encoder(self, request_id: str) -> bool:
        return False

    def _make_room(self) -> None:
        """Pauses one sequence by preemption, if a tenant below its share waits for its place or its
        KV blocks. The sequence goes on later, from the tokens that it has."""
        shares = Shares(map(_tenant_of, self.running))
        # Paused sequences stand at the front, and the fair order has newcomers next.
        front = islice(self.waiting, self.max_num_running_reqs + MAX_TRIED)
        owed = (r for r in chain(self.kv_holding_waiting, front) if shares.is_owed(_tenant_of(r)))
        request = next(filter(self._may_pause_others, islice(owed, MAX_TRIED)), None)
        was_passed_over, self._next_in_line = request is self._next_in_line, request
        if request is None:
            return
        is_full = len(self.running) >= self.max_num_active_reqs
        if is_full or (was_passed_over and self._had_tokens_to_spare):
            newest = next(r for r in reversed(self.running) if _tenant_of(r) == shares.largest)
            self.running.remove(newest)
            self._preempt_request(newest, time.monotonic(), self.requires_kv_delivery)
            self._num_pauses[request] = self._num_pauses.get(request, 0) + 1
        if request not in self.kv_holding_waiting:
            self.waiting.remove_request(request)
            self.waiting.prepend_request(request)

    def _may_pause_others(self, request: Request) -> bool:
        return self._num_pauses.get(request, 0) < MAX_PAUSES and self.could_begin(request)


def notes_on(request: Request) -> Mapping[str, Any]:
    """What the decoder has told the scheduler of a request."""
    params = request.sampling_params
    return cast(
        Mapping[str, Any], params.extra_args if params else request.pooling_params.extra_kwargs
    )


def _tenant_of(request: Request) -> TenantShare:
    return TenantShare(*notes_on(request)[TENANT])


def _is_batch(request: Request) -> bool:
    return bool(request.priority >= BATCH_PLACE)
