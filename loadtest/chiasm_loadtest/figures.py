"""A run's figures, under the names that `vllm bench serve` gives them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from chiasm_loadtest.client import Sample
from chiasm_loadtest.plan import LoadSpec

STATISTICS: dict[str, Callable[[list[float]], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "std": np.std,
    "p90": partial(np.percentile, q=90),
    "p99": partial(np.percentile, q=99),
    "max": np.max,
}
STAGES = ("fetch", "preprocess", "encode", "remote-prefill", "prefill")


def summarise(plan: LoadSpec, samples: Sequence[Sample]) -> dict[str, Any]:
    began = min(sample.planned for sample in samples)
    duration = max(sample.planned + sample.end for sample in samples) - began
    good = [sample for sample in samples if sample.failure is None]
    failed = [sample for sample in samples if sample.failure]
    prompt, output = sum(s.prompt_tokens for s in good), sum(s.output_tokens for s in good)
    num_within = sum(
        all(ms <= limit for name, limit in plan.limits_ms.items() for ms in _latencies(s)[name])
        for s in good
    )
    attainment = num_within / len(samples)
    figures = {
        "duration": duration,
        "num_prompts": len(samples),
        "completed": len(good),
        "failed": len(failed),
        "failures": dict(Counter(sample.failure for sample in failed)),
        "failure_examples": {sample.failure: sample.complaint for sample in reversed(failed)},
        "retried_refusals": sum(sample.refusals for sample in samples),
        "total_input_tokens": prompt,
        "total_output_tokens": output,
        "request_throughput": len(good) / duration,
        "request_goodput": num_within / duration if plan.limits_ms else None,
        "output_throughput": output / duration,
        "total_token_throughput": (prompt + output) / duration,
        "attainment": attainment,
        "passed": attainment >= (plan.attainment if plan.limits_ms else 1),
        "max_send_lag_ms": 1000 * max(sample.sent for sample in samples),
    }
    figures |= _statistics(good) | _server_figures(good)
    if len({sample.has_media for sample in good}) > 1:
        figures["text_only"] = _statistics([sample for sample in good if not sample.has_media])
    if len(models := sorted({sample.model for sample in samples})) > 1:
        figures["models"] = {
            model: _statistics([sample for sample in good if sample.model == model])
            | {"completed": sum(sample.model == model for sample in good)}
            | {"failed": sum(sample.model == model for sample in failed)}
            for model in models
        }
    figures["requests"] = [_details(s, began) for s in sorted(samples, key=lambda s: s.planned)]
    return figures


def _latencies(sample: Sample) -> dict[str, list[float]]:
    """A finished request's latencies, in milliseconds."""
    first, end, gaps = 1000 * sample.token_times[0], 1000 * sample.end, sample.output_tokens - 1
    return {
        "ttft": [first],
        "tpot": [(end - first) / gaps] if gaps > 0 else [],
        "itl": [1000 * (later - earlier) for earlier, later in pairwise(sample.token_times)],
        "e2el": [end],
    }


def _statistics(good: Sequence[Sample]) -> dict[str, float | None]:
    latencies = list(map(_latencies, good))
    figures = {}
    for name in ("ttft", "tpot", "itl", "e2el"):
        values = [ms for own in latencies for ms in own[name]]
        for statistic, measure in STATISTICS.items():
            figures[f"{statistic}_{name}_ms"] = float(measure(values)) if values else None
    return figures


def _server_figures(good: Sequence[Sample]) -> dict[str, Any]:
    """Stage times and the cache's hit rate, from Chiasm's Server-Timing headers. Unlike its
    metrics, these cover exactly this run's requests, whichever pod served them."""

    def given(name: str) -> list[float]:
        return [sample.server_timing[name] for sample in good if name in sample.server_timing]

    cached, encoded = sum(given("cached-units")), sum(given("encoded-units"))
    return {
        "mean_stage_ms": {stage: float(np.mean(given(stage))) for stage in STAGES if given(stage)},
        "unit_hit_rate": cached / (cached + encoded) if cached + encoded else None,
    }


def _details(sample: Sample, began: float) -> dict[str, Any]:
    tpot = [] if sample.failure else _latencies(sample)["tpot"]
    return {
        "start": round(sample.planned - began, 4),
        "model": sample.model,
        "has_media": sample.has_media,
        "failure": sample.failure,
        "ttft_ms": round(1000 * sample.token_times[0], 2) if sample.token_times else None,
        "e2el_ms": round(1000 * sample.end, 2),
        "tpot_ms": round(tpot[0], 2) if tpot else None,
        "prompt_tokens": sample.prompt_tokens,
        "cached_tokens": sample.cached_tokens,
        "output_tokens": sample.output_tokens,
        "server_timing": sample.server_timing,
    }
