"""Replays a day's load through the autoscaler's rule, for a simulated pool of decoders.

    python -m benchmarks.autoscaling [--start-seconds 60 600]

The targets are the chart's. The pool is a fluid, in steps of a second, with assumed costs.
"""

import argparse
import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

VALUES = Path(__file__).parents[1] / "deploy/helm/chiasm/values.yaml"
DAY_S = 24 * 3600
NIGHT_RATE, PEAK_RATE = 8, 80  # requests a second

# A replica completes at most 16.7 requests a second, about as values-qwen3-vl.yaml is estimated to.
GPUS, PREFILL_S, TOKENS, STEP_S, SEQUENCE_S, KV_SEQUENCES = 2, 0.04, 200, 0.006, 0.0001, 256
TTFT_LIMIT_S, TPOT_LIMIT_S = 2, 0.05

# Kubernetes' defaults, and the chart's window for scaling down.
PERIOD_S, TOLERANCE, WINDOW_S = 15, 0.1, 600
# For each signal, its target's name in the values, and the seconds that its query averages.
SIGNALS = {
    "backlog": ("target", 60),
    "prefill": ("busy", 120),
    "kv-cache": ("kvCache", 60),
    "sequences": ("sequences", 60),
}


@dataclass
class Pool:
    ready: int
    waiting: float = 0
    running: float = 0
    prefill: float = 0  # seconds of it in the last second, in all replicas

    def step(self, arrivals: int) -> bool:
        """Passes a second, and says whether requests now meet their limits. Prefill goes first."""
        self.waiting += arrivals
        room = max(0, KV_SEQUENCES * self.ready - self.running)
        begun = min(self.waiting, room, self.ready / PREFILL_S)
        self.waiting, self.prefill = self.waiting - begun, begun * PREFILL_S
        self.running += begun
        free = max(1e-3, 1 - self.prefill / self.ready)
        tpot_s = (STEP_S + SEQUENCE_S * self.running / self.ready) / free
        self.running -= self.running * min(1, 1 / (TOKENS * tpot_s))
        return self.waiting <= TTFT_LIMIT_S * begun and tpot_s <= TPOT_LIMIT_S

    def signals(self) -> dict[str, float]:
        running = {"sequences": self.running, "kv-cache": self.running / KV_SEQUENCES}
        return {"backlog": self.waiting, "prefill": self.prefill, **running}


def replay(signals: Collection[str], start_s: int, least: int = 1) -> tuple[float, float]:
    """The share of requests that miss a limit, and the GPU hours."""
    scaling = yaml.safe_load(VALUES.read_text())["decoder"]["autoscaling"]
    swing = (1 - np.cos(np.linspace(0, 2 * np.pi, DAY_S))) / 2
    day = np.random.default_rng(0).poisson(NIGHT_RATE + (PEAK_RATE - NIGHT_RATE) * swing)
    pool, ready_at, missed, replica_s = Pool(least), [0] * least, 0, 0
    history = {name: deque[float](maxlen=SIGNALS[name][1]) for name in signals}
    wishes = deque[int](maxlen=WINDOW_S // PERIOD_S)
    for now, arrivals in enumerate(day.tolist()):
        pool.ready, count = sum(time <= now for time in ready_at), len(ready_at)
        missed += 0 if pool.step(arrivals) else arrivals
        replica_s += count
        for name, values in history.items():
            values.append(pool.signals()[name])
        if now % PERIOD_S:
            continue
        needs = [sum(v) / len(v) / scaling[SIGNALS[name][0]] for name, v in history.items()]
        wishes.append(
            max(count if abs(n / count - 1) <= TOLERANCE else math.ceil(n) for n in needs)
        )
        grown = min(wishes[-1], max(count + 4, 2 * count), scaling["maxReplicas"])
        count = grown if grown > count else max(least, min(count, max(wishes)))
        ready_at = (ready_at + [now + start_s] * count)[:count]
    return missed / int(day.sum()), GPUS * replica_s / 3600


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--start-seconds", type=int, nargs="+", default=[60, 600])
    print("| Scales on | A pod starts in | Requests that miss a limit | GPU hours |")
    print("|---|---|---|---|")
    for start_s in parser.parse_args().start_seconds:
        for name, signals in (("Backlog alone", ["backlog"]), ("Backlog and load", SIGNALS)):
            missed, hours = replay(signals, start_s)
            print(f"| {name} | {start_s} s | {missed:.2%} | {hours:.0f} |")
    missed, hours = replay([*SIGNALS], 0, least=8)
    print(f"| Nothing: eight replicas | | {missed:.2%} | {hours:.0f} |")


if __name__ == "__main__":
    main()
