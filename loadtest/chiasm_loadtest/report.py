"""Results for people: a table in the terminal, and one HTML file that loads nothing."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import Template
from rich.console import Console
from rich.table import Column, Table

from chiasm_loadtest import results, verdict
from chiasm_loadtest.results import Result

Points: TypeAlias = Sequence[tuple[float, float]]

MAX_POINTS = 2000  # a longer series is thinned to this many


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    series: Mapping[str, Points]
    joined: bool = True
    limits: Sequence[float] = ()  # drawn across the plot

    def ticks(self, axis: int) -> list[float]:
        """Round numbers from zero to beyond the largest value."""
        values = [point[axis] for points in self.series.values() for point in points]
        largest = max([*values, *(self.limits if axis else ())]) or 1
        power = 10 ** math.floor(math.log10(largest / 5))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= largest / 5)
        return [step * index for index in range(math.ceil(largest / step) + 1)]


def show(named: Mapping[str, Result]) -> None:
    console = Console(markup=False, highlight=False)
    for headline in _lines(named, results.headlines):
        console.print(headline, soft_wrap=True, style="bold")
    (corner, *names), *lines = results.table(named)
    table = Table(corner, *(Column(name, justify="right", overflow="fold") for name in names))
    for line in lines:
        table.add_row(*line)
    console.print(table)
    for remark in _lines(named, results.remarks):
        console.print(remark, soft_wrap=True)
    console.print(results.FORMULAS, style="dim")


def write_html(path: Path, named: Mapping[str, Result]) -> None:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    page = Template(source, autoescape=True, trim_blocks=True).render(
        table=results.table(named),
        headlines=list(_lines(named, results.headlines)),
        remarks=list(_lines(named, results.remarks)),
        formulas=results.FORMULAS,
        stages=[
            (_prefix(named, name) + s.name, s)
            for name, run in named.items()
            for s in verdict.stages(run)
        ],
        plots=[plot for plot in _plots(named) if plot.series],
        number=results.number,
    )
    path.write_text(page, encoding="utf-8")


def _prefix(named: Mapping[str, Result], name: str) -> str:
    """The run's name as a prefix for its text, if several runs are shown."""
    return f"{name}: " if len(named) > 1 else ""


def _lines(named: Mapping[str, Result], of: Callable[[Result], Iterable[str]]) -> Iterator[str]:
    for name, result in named.items():
        yield from (_prefix(named, name) + text for text in of(result))


def _plots(named: Mapping[str, Result]) -> Iterator[Plot]:
    done = {name: [r for r in run["requests"] if not r["failure"]] for name, run in named.items()}

    def plot(
        title: str,
        x_label: str,
        series: Mapping[str, Points],
        joined: bool = True,
        limits: Iterable[float | None] = (),
    ) -> Plot:
        thinned = {k: v[:: math.ceil(len(v) / MAX_POINTS)] for k, v in series.items() if v}
        return Plot(title, x_label, thinned, joined, sorted({*filter(None, limits)}))

    for latency in ("ttft", "tpot", "e2el"):
        key, label = f"{latency}_ms", results.LATENCIES[latency]
        limits = [run["plan"]["limits_ms"].get(latency) for run in named.values()]
        timed = {name: [r for r in own if r.get(key) is not None] for name, own in done.items()}
        by_start = {name: [(r["start"], r[key]) for r in own] for name, own in timed.items()}
        yield plot(f"{label} of each request, ms", "planned start, s", by_start, False, limits)
        ranked = {name: _percentiles(own, key) for name, own in timed.items()}
        yield plot(f"{label} by percentile, ms", "percentile", ranked, limits=limits)
    rates = {name: _hit_rates(own) for name, own in done.items()}
    yield plot("Units from the cache so far, %", "planned start, s", rates)
    memory = {
        _prefix(named, name) + service: [(at, size / 2**20) for at, size in readings]
        for name, run in named.items()
        for service, readings in run["memory_bytes"].items()
    }
    yield plot("Resident memory, MiB", "time, s", memory)
    sweeps = {
        name: sorted((s["request_rate"], 100 * s["attainment"]) for s in run.get("sweep", ()))
        for name, run in named.items()
    }
    yield plot(
        "Requests within the limits, %",
        "requests a second",
        sweeps,
        limits=[100 * run["plan"]["attainment"] for run in named.values()],
    )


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
