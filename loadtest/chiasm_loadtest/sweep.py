"""The search for the highest rate that stays within the limits."""

import math
from dataclasses import replace
from typing import Any

from chiasm_loadtest.plan import LoadSpec
from chiasm_loadtest.run import Server

STEP_FIGURES = ("request_rate", "request_throughput", "attainment", "passed", "p99_ttft_ms")


async def sweep(server: Server, plan: LoadSpec, num_steps: int) -> dict[str, Any]:
    """Doubles or halves the rate until one has passed and one missed, then bisects. Returns the
    figures of the fastest step that passed, or else of the slowest."""
    rate, passed, missed = plan.rate or 1, None, None
    steps: list[dict[str, Any]] = []
    for index in range(num_steps):
        # Each step has its own seed, so that it does not find the last step's images cached.
        step = await server.measure(replace(plan, rate=rate, seed=plan.seed * num_steps + index))
        if steps and server.stop.is_set():
            break
        steps.append({name: step[name] for name in STEP_FIGURES})
        if step["passed"]:
            passed = step
        else:
            missed = step
        if passed and missed:
            rate = math.sqrt(passed["request_rate"] * missed["request_rate"])
        else:
            rate *= 2 if passed else 0.5
        if server.stop.is_set():
            break
    shown = passed or missed
    assert shown is not None
    return shown | {"highest_rate": passed["request_rate"] if passed else None, "sweep": steps}
