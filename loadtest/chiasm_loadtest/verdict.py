"""What a result comes to: whether it passed, where its time went, and what was run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Result: TypeAlias = Mapping[str, Any]

# Chiasm's stages before the first token, and what to do when requests wait in each.
REMEDIES = {
    "fetch": "look at the servers of the images' URLs",
    "preprocess": "give the preprocessors more cores",
    "encode": "add encoders",
    "remote-prefill": "add prefillers",
    "prefill": "add decoders",
}
LIMITS = {
    "ttft": "to first token",
    "tpot": "per output token",
    "itl": "between tokens",
    "e2el": "end to end",
}
NOTABLE_WAIT = 0.1  # a wait over this share of the time to first token is a bottleneck


@dataclass(frozen=True)
class Stage:
    """A stage's mean times over all completed requests, including those that skipped it."""

    name: str
    total_ms: float
    wait_ms: float | None  # None if the server reported no work time to subtract

    @property
    def work_ms(self) -> float:
        return self.total_ms - (self.wait_ms or 0)


def stages(result: Result) -> list[Stage]:
    timings = [r["server_timing"] for r in result["requests"] if not r["failure"]]
    found = []
    for name in REMEDIES:
        if own := [timing for timing in timings if name in timing]:
            # Parallel workers' summed work may exceed the stage's duration, hence the max.
            waits = [max(0, t[name] - t[f"{name}-work"]) for t in own if f"{name}-work" in t]
            total = sum(timing[name] for timing in own) / len(timings)
            found.append(Stage(name, total, sum(waits) / len(timings) if waits else None))
    return found


def verdict(result: Result) -> str:
    plan, word = result["plan"], "Passed" if result["passed"] else "Missed"
    if not plan["limits_ms"]:
        word = "Passed" if result["passed"] else "Failed"
        counts = f"{result['failed']} of {result['num_prompts']}"
        return f"{word}: {counts} requests failed. No limits were set."
    limits = ", ".join(f"{ms:,g} ms {LIMITS[name]}" for name, ms in plan["limits_ms"].items())
    text = (
        f"{word}: {result['attainment']:.1%} of requests met the limits ({limits}), "
        f"and {plan['attainment']:.1%} must."
    )
    rate = result.get("highest_rate")
    return f"{text} The highest rate that passed is {rate:.3g} a second." if rate else text


def bottleneck(result: Result) -> str:
    if refused := result["failures"].get("HTTP 429"):
        return f"Bottleneck: a budget, which refused {refused} requests and is named below."
    if not (found := stages(result)):
        return "The bottleneck is not known, since no reply had Chiasm's Server-Timing header."
    limits = result["plan"]["limits_ms"]
    missed = [name for name, ms in limits.items() if (result[f"max_{name}_ms"] or 0) > ms]
    if not result["passed"] and missed and {*missed} <= {"tpot", "itl"}:
        return "Bottleneck: decode, since only the pace of tokens missed its limit; add decoders."
    queued = max(found, key=lambda stage: stage.wait_ms or 0)
    if (queued.wait_ms or 0) > NOTABLE_WAIT * result["mean_ttft_ms"]:
        return (
            f"Bottleneck: {queued.name}, where a request waits {queued.wait_ms:,.0f} ms beside "
            f"{queued.work_ms:,.0f} ms of work; {REMEDIES[queued.name]}."
        )
    longest = max(found, key=lambda stage: stage.total_ms)
    told = "No stage has a queue" if queued.wait_ms is not None else "Waiting was not recorded"
    which = f"{longest.name}, at {longest.total_ms:,.0f} ms"
    return f"{told}. The longest before the first token is {which}."


def circumstances(result: Result) -> Iterator[str]:
    plan, rate = result["plan"], result["request_rate"]
    load = f"{rate:.3g} a second" if rate else f"{result['max_concurrency']} at once"
    size = "of your own" if plan["files"] else "of {}x{}".format(*plan["image_size"])
    media = f"{plan['images']} {size} in each, at detail {plan['detail']}"
    media += f", {plan['repeat_share']:.0%} repeated" if plan["scenario"] == "repeats" else ""
    shown = "" if plan["scenario"] == "text" else f" Media: {media}."
    yield (
        f"Run: {result['num_prompts']} requests of {plan['scenario']}, {load}, "
        f"seed {plan['seed']}, with answers of {plan['output_tokens']} tokens.{shown}"
    )
    where = f" at {result['url']}" if result.get("url") else ""
    where += f", version {result['server_version']}" if result.get("server_version") else ""
    yield f"Against: {result['model_id']}{where}. Ended {result['date']}."
