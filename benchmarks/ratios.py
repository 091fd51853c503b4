"""Figures from several rounds, side by side."""

import os
import platform
import statistics
import time
from contextlib import contextmanager
from pathlib import Path


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{os.cpu_count()} cores of {next(names, platform.machine())}"


@contextmanager
def reporting_steal():
    """A virtual machine's neighbours slow most the side whose threads sleep and wake most."""

    def stolen_seconds():
        stat = Path("/proc/stat")
        return int(stat.read_text().split()[8]) / os.sysconf("SC_CLK_TCK") if stat.exists() else 0

    began, before = time.perf_counter(), stolen_seconds()
    yield
    share = (stolen_seconds() - before) / (time.perf_counter() - began) / os.cpu_count()
    print(f"The host kept {share:.0%} of the CPU time from this machine.", flush=True)


def spread(values):
    """The median, then the least and the most."""
    middle, least, most = (f(values) for f in (statistics.median, min, max))
    digits = 0 if middle >= 1000 else 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} ({least:.{digits}f} to {most:.{digits}f})"


def row(label, theirs, ours, *more, higher_is_better=False):
    """The ratio is that of the two medians, and is over 1 where Chiasm is ahead. Its range is
    that of the rounds' own ratios."""
    above, below = (ours, theirs) if higher_is_better else (theirs, ours)
    rounds = [a / b for a, b in zip(above, below, strict=True)]
    ratio = statistics.median(above) / statistics.median(below)
    cell = f"{ratio:.2f} ({min(rounds):.2f} to {max(rounds):.2f})"
    print("|", " | ".join([label, spread(theirs), spread(ours), cell, *more]), "|", flush=True)


def heading(*columns):
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
