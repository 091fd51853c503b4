"""The scheduler for vLLM's V1 model runner, which is the one that CPUs use."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


class SpanKeepingScheduler(Scheduler):
    """vLLM withholds from its workers the spans that a prefix hit covers. If the request is then
    preempted and its prefix evicted, the V1 runner needs them after all, and the engine dies of an
    "Encoder cache miss". The V2 runner, on GPUs, is sent them again."""

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = super().schedule(*args, **kwargs)
        for request in output.scheduled_new_reqs:
            request.mm_features = self.requests[request.req_id].mm_features
        return output
