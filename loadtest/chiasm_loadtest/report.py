"""Results for people: a table in the terminal, and one HTML file that loads nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import Template
from rich.console import Console
from rich.table import Column, Table

from chiasm_loadtest import results
from chiasm_loadtest.results import Result

Points: TypeAlias = Sequence[tuple[float, float]]

MAX_POINTS = 2000  # of one series


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    series: Mapping[str, Points]
    joined: bool = True

    def ticks(self, axis: int) -> list[float]:
        """Round numbers from zero to beyond the largest value."""
        largest = max(point[axis] for points in self.series.values() for point in points) or 1
        power = 10 ** math.floor(math.log10(largest / 5))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= largest / 5)
        return [step * index for index in range(math.ceil(largest / step) + 1)]


def show(named: Mapping[str, Result]) -> None:
    console = Console(markup=False, highlight=False)
    (corner, *names), *lines = results.table(named)
    table = Table(corner, *(Column(name, justify="right", overflow="fold") for name in names))
    for line in lines:
        table.add_row(*line)
    console.print(table)
    for remark in _remarks(named):
        console.print(remark, soft_wrap=True)
    console.print(results.FORMULAS, style="dim")


def write_html(path: Path, named: Mapping[str, Result]) -> None:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    page = Template(source, autoescape=True, trim_blocks=True).render(
        table=results.table(named),
        remarks=[*_remarks(named), results.FORMULAS],
        plots=[plot for plot in _plots(named) if plot.series],
        number=results.number,
    )
    path.write_text(page, encoding="utf-8")


def _remarks(named: Mapping[str, Result]) -> Iterator[str]:
    for name, result in named.items():
        yield from (f"{name}: " * (len(named) > 1) + text for text in results.remarks(result))


def _plots(named: Mapping[str, Result]) -> Iterator[Plot]:
    done = {name: [r for r in run["requests"] if not r["failure"]] for name, run in named.items()}

    def plot(title: str, x_label: str, series: Mapping[str, Points], joined: bool = True) -> Plot:
        thinned = {k: v[:: math.ceil(len(v) / MAX_POINTS)] for k, v in series.items() if v}
        return Plot(title, x_label, thinned, joined)

    for key, label in (("ttft_ms", "To first token, ms"), ("e2el_ms", "End to end, ms")):
        by_start = {name: [(r["start"], r[key]) for r in own] for name, own in done.items()}
        yield plot(label, "planned start, s", by_start, joined=False)
        yield plot(
            label, "percentile", {name: _percentiles(own, key) for name, own in done.items()}
        )
    rates = {name: _hit_rates(own) for name, own in done.items()}
    yield plot("Units from the cache so far, %", "planned start, s", rates)
    memory = {
        f"{name}: " * (len(named) > 1) + service: [(at, size / 2**20) for at, size in readings]
        for name, run in named.items()
        for service, readings in run["memory_bytes"].items()
    }
    yield plot("Main processes' memory, MiB", "time, s", memory)
    sweeps = {
        name: sorted((s["request_rate"], 100 * s["attainment"]) for s in run.get("sweep", ()))
        for name, run in named.items()
    }
    yield plot("Requests within the limits, %", "requests a second", sweeps)


def _percentiles(requests: Sequence[Mapping[str, Any]], key: str) -> Points:
    values = sorted(request[key] for request in requests)
    return [(100 * rank / len(values), value) for rank, value in enumerate(values, 1)]


def _hit_rates(requests: Sequence[Mapping[str, Any]]) -> Points:
    points, cached, encoded = [], 0, 0
    for request in requests:
        cached += request["server_timing"].get("cached-units", 0)
        encoded += request["server_timing"].get("encoded-units", 0)
        if cached + encoded:
            points.append((request["start"], 100 * cached / (cached + encoded)))
    return points
