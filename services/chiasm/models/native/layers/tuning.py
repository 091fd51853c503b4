"""Finds the quickest attention kernel and the fused steps that give right results on a device."""

import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from chiasm.models.native.layers.attention import Kernel, Segments, check_kernel
from chiasm.models.native.layers.steps import PLAIN, Steps, check_step
from chiasm.models.native.layers.trials import Trial, try_out

log = logging.getLogger(__name__)

# Kernels are timed at the size of the published towers.
NUM_HEADS, NUM_LAYERS = 16, 27


@dataclass(frozen=True)
class Bench:
    """The device, dtype and sizes at which kernels are checked and timed."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    # The units' lengths in a few batches, of which the first is a warm-up. They vary between
    # batches as real images' do, so that a kernel that compiles for each length is timed with that
    # cost.
    batches: Sequence[Sequence[int]] = ()


def try_kernels(candidates: Mapping[str, Kernel], bench: Bench) -> dict[str, Trial]:
    """Checks each kernel's results, and times those that pass."""
    trials = {}
    for name, kernel in candidates.items():
        trial = check_kernel(kernel, bench.head_size, bench.device, bench.dtype)
        if bench.batches and not trial.problem:
            trial = _timed(trial, kernel, bench)
        if trial.problem:
            level = logging.INFO if trial.error is None else logging.WARNING
            log.log(level, "not using the attention kernel %s: %s", name, trial.problem)
        elif trial.seconds:
            log.info("the attention kernel %s takes %.1f ms a batch", name, 1000 * trial.seconds)
        trials[name] = trial
    return trials


def quickest(trials: Mapping[str, Trial]) -> str | None:
    sound = [name for name, trial in trials.items() if not trial.problem]
    return min(sound, key=lambda name: trials[name].seconds or 0, default=None)


def try_steps(bench: Bench) -> tuple[Steps, dict[str, Trial]]:
    """The fused steps that pass their checks, with plain ones in place of the others."""
    steps, trials = PLAIN, {}
    for name in vars(PLAIN):
        trials[name] = try_out(partial(_fused_error, name, bench), bench.dtype)
        if problem := trials[name].problem:
            log.warning("not fusing the step %s: %s", name, problem)
        else:
            steps = replace(steps, **{name: getattr(_fused(), name)})
    return steps, trials


def _fused() -> Steps:
    from chiasm.models.native.layers.fused import FUSED  # Triton may be missing

    return FUSED


def _fused_error(name: str, bench: Bench) -> float:
    return check_step(name, _fused(), bench.head_size, bench.device, bench.dtype)


def _timed(trial: Trial, kernel: Kernel, bench: Bench) -> Trial:
    seconds: list[float] = []

    def run_batches() -> float:
        seconds.extend(_seconds(kernel, lengths, bench) for lengths in bench.batches)
        return 0

    if (failed := try_out(run_batches, bench.dtype)).problem:  # out of memory, for example
        return failed
    return replace(trial, seconds=statistics.median(seconds[1:]))


def _seconds(kernel: Kernel, lengths: Sequence[int], bench: Bench) -> float:
    shape = (sum(lengths), 3, NUM_HEADS, bench.head_size)
    query, key, value = torch.randn(shape, device=bench.device, dtype=bench.dtype).unbind(1)
    segments = Segments.of(lengths, bench.device)
    wait_for(bench.device)
    began = time.perf_counter()
    for _ in range(NUM_LAYERS):
        kernel(query, key, value, segments, segments).flatten(1)
    wait_for(bench.device)
    return time.perf_counter() - began


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
