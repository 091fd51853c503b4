"""Result files, and the rows in which results are shown."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from chiasm_loadtest import verdict
from chiasm_loadtest.plan import LoadTestError

Result: TypeAlias = Mapping[str, Any]

# Later releases may add keys, and must go on reading this version.
FORMAT_VERSION = 1
TOTALS = {
    "highest_rate": "Highest rate within limits, /s",
    "completed": "Completed",
    "failed": "Failed",
    "duration": "Duration, s",
    "request_throughput": "Requests/s",
    "request_goodput": "Goodput, requests/s",
    "output_throughput": "Output tokens/s",
}
LATENCIES = {
    "ttft": "To first token",
    "tpot": "Per output token",
    "itl": "Between tokens",
    "e2el": "End to end",
}
FORMULAS = (
    "Times run from a request's planned start. Per output token = (end - first token) / "
    "(tokens - 1). Between tokens = the gaps between events with text. Goodput = requests a "
    "second that met every limit."
)
NOTABLE_LAG_MS = 100


def write(path: Path, result: Result) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **result}, indent=1)
    path.write_text(text + "\n", encoding="utf-8")


def read(path: Path) -> Result:
    try:
        result: Result = json.loads(path.read_bytes())
        if (version := result["format_version"]) != FORMAT_VERSION:
            raise LoadTestError(f"{path} has format version {version!r}, which this release lacks")
        # Format everything once, so that a damaged file fails here and not in mid-report.
        for value in rows(result).values():
            number(value)
        list(remarks(result))
        headlines(result)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadTestError(f"{path} is not a result of chiasm loadtest: {error!r}") from None
    return result


def table(results: Mapping[str, Result]) -> list[list[str]]:
    """A heading row, then each figure of every result, with its ratio to the first result's."""
    columns = list(map(rows, results.values()))
    lines = [["", *results]]
    for label in dict.fromkeys(label for column in columns for label in column):
        first, *others = (column.get(label) for column in columns)
        ratios = (f" ({x / first:.2f}x)" if first and x is not None else "" for x in others)
        cells = (number(x) + ratio for x, ratio in zip(others, ratios, strict=True))
        lines.append([label, number(first), *cells])
    return lines


def rows(result: Result) -> dict[str, float]:
    found = {label: result.get(name) for name, label in TOTALS.items()}
    for name, label in LATENCIES.items():
        for statistic in ("median", "p99", "max") if name == "itl" else ("median", "p99"):
            found[f"{label}, {statistic} ms"] = result[f"{statistic}_{name}_ms"]
    for name, label in LATENCIES.items():
        found[f"Text only: {label.lower()}, p99 ms"] = result.get("text_only", {}).get(
            f"p99_{name}_ms"
        )
    for model, own in result.get("models", {}).items():
        found |= {f"{model}: {name}": own[name] for name in ("completed", "failed")}
        for name in ("ttft", "tpot"):
            found[f"{model}: {LATENCIES[name].lower()}, p99 ms"] = own[f"p99_{name}_ms"]
    for stage in verdict.stages(result):
        found[f"In {stage.name}, mean ms"] = stage.total_ms
        found[f"Of that, waiting for {stage.name}"] = stage.wait_ms
    if result["unit_hit_rate"] is not None:
        found["Units from the cache, %"] = 100 * result["unit_hit_rate"]
    for service, readings in result["memory_bytes"].items():
        found[f"Peak of {service}, MiB"] = max(size for _, size in readings) / 2**20
    return {label: value for label, value in found.items() if value is not None}


def headlines(result: Result) -> list[str]:
    return [verdict.verdict(result), verdict.bottleneck(result)]


def remarks(result: Result) -> Iterator[str]:
    yield from verdict.circumstances(result)
    for cause, count in result["failures"].items():
        yield f"{count} failed with {cause}. {result['failure_examples'][cause]}"
    if "sweep" in result and all(step["passed"] for step in result["sweep"]):
        yield "No step missed the limits. Raise --rate, --sweep-steps or --requests."
    if (lag := result["max_send_lag_ms"]) > NOTABLE_LAG_MS:
        yield f"The client sent a request {lag:.0f} ms late, which its times include."


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 1000 or value == int(value) else f"{value:.4g}"
