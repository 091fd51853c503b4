"""Checks and times the towers' GPU path, with random weights. Exits with 1 if a check fails.

Needs only torch, Triton, transformers, Pillow and this tree: `make gpu-check`. Without a GPU the
towers are small, Triton's interpreter runs the kernels, and the speeds mean nothing.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from benchmarks import towers
from benchmarks.tower_cases import (
    DEVICE,
    HALF,
    ON_GPU,
    cases,
    random_pixels,
    random_tensors,
    small_cases,
)
from chiasm.models.native.layers.attention import KERNELS
from chiasm.models.native.layers.batches import Fault, start_batch
from chiasm.models.native.layers.runner import TowerRunner, auto_dtype
from chiasm.models.native.layers.trials import TOLERANCES
from chiasm.models.native.layers.tuning import Bench, quickest, try_kernels, try_steps
from chiasm.tools.verify.reference_tower import error_limit, reference_embeddings, relative_error
from chiasm.tools.verify.report import Failure, Report

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
LENGTHS = [[10764 + 312 * n, 1656] for n in range(4)] if ON_GPU else [[40], [48]]
SAME_UNIT_ERROR = 0.1  # between batches of other sizes; another unit's embedding is off by about 1


def check_kernels(report, label, dtype):
    """Returns the quickest attention kernel and the steps, as an encoder would pick them."""
    bench = Bench(DEVICE, dtype, towers.HEAD_SIZE, LENGTHS)
    candidates = dict(KERNELS)
    if not ON_GPU and dtype == torch.bfloat16:
        del candidates["triton"]  # the interpreter's matrix product misreads bfloat16
    attention, (steps, fused) = try_kernels(candidates, bench), try_steps(bench)
    for name, trial in (attention | fused).items():
        if trial.error is None:  # only another library's kernel may be absent
            is_ours = name == "triton" or name in fused
            report.add(f"{name}, {label}", "fail" if is_ours else "skip", trial.problem)
        else:
            timing = f"{1000 * trial.seconds:.1f} ms a batch" if trial.seconds else ""
            report.within(f"{name}, {label}", "error", trial.error, TOLERANCES[dtype], timing)
    if not ON_GPU and "triton" in attention:  # it is the slowest here, and the one to check
        return "triton", steps
    return quickest(attention) or "sdpa", steps


def runner_of(case, dtype, kernel, steps):
    weights = random_tensors(case, DEVICE, torch.bfloat16)  # as checkpoints are published
    tensors = {name: weight.to(dtype) for name, weight in weights.items()}
    return TowerRunner(case.vision, tensors, KERNELS[kernel], steps)


def check_parity(report, name, case, picked):
    units = case.units[:3]
    pixels, weights = random_pixels(units), random_tensors(case, DEVICE, torch.bfloat16)
    config, given = case.config.to_dict(), list(zip(units, pixels, strict=True))

    def reference(dtype):
        return reference_embeddings(config, weights, given, (HALF, HALF), DEVICE, dtype)

    exact = reference(torch.float32)
    for label, dtype in DTYPES.items():
        ours = runner_of(case, dtype, *picked[dtype])(units, pixels)
        error, rounding = relative_error(ours, exact), relative_error(reference(dtype), exact)
        note = f"transformers' own is {rounding:.2g}"
        report.within(f"{name}, {label}", "relative error", error, error_limit(rounding), note)


def encode(runner, units, pixels, note_split=lambda: None):
    return start_batch(runner, units, pixels, note_split)()


def check_streams(report, runner, units):
    """Batches follow each other with no wait, while other threads collect them, as in an encoder.
    A buffer that a stream reused too soon would give one batch another's values."""
    batches = [random_pixels(units) for _ in range(12 if ON_GPU else 3)]
    expected = [output for pixels in batches for output in encode(runner, units, pixels)]
    with ThreadPoolExecutor(2) as waiters:
        pending = [waiters.submit(start_batch(runner, units, p, lambda: None)) for p in batches]
    actual = [output for batch in pending for output in batch.result()]
    report.within("streams", "relative error", relative_error(actual, expected), 1e-3)


@contextmanager
def little_memory(runner, units, pixels):
    """Yields a runner with room for half of this batch. A CPU has no such error, so it is faked."""
    if not ON_GPU:

        def small_device(shapes, data):
            if sum(s.num_rows for s in shapes) > sum(s.num_rows for s in units) / 2:
                raise torch.OutOfMemoryError
            return runner(shapes, data)

        vars(small_device).update(vars(runner))
        yield small_device
        return
    needed = towers.peak_bytes(lambda: encode(runner, units, pixels))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + needed / 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield runner
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def check_memory(report, runner, units):
    """A batch that is too large is halved, and a unit that is too large fails alone."""
    last = units[-1]
    huge = type(last)(1, last.height * 8, last.width * 8, last.num_rows * 64)
    pixels, splits = random_pixels(units), []
    expected = encode(runner, units, pixels)
    with little_memory(runner, units, pixels) as cramped:
        given = [huge, *units], random_pixels([huge]) + pixels
        refused, *actual = encode(cramped, *given, lambda: splits.append(1))
    if refused is not Fault.OUT_OF_MEMORY or any(isinstance(x, Fault) for x in actual):
        raise Failure("it was not the large unit alone that ran out of memory")
    error, note = relative_error(actual, expected), f"{len(splits)} splits"
    report.within("out of memory", "relative error", error, SAME_UNIT_ERROR, note)


def measure_speed(report, name, case, dtype, kernel, steps):
    sides = [towers.ours(case, kernel, dtype, steps=steps)]
    sides += [towers.theirs(case, attention, dtype) for attention in towers.their_attentions()]
    rounds = [[towers.seconds(work) for work in sides] for _ in range(6 if ON_GPU else 2)]
    ours, *theirs = (statistics.median(times[1:]) for times in zip(*rounds, strict=True))
    work, best = towers.teraflop(case), min(theirs)
    rates = f"{work / ours:.3g} TFLOP/s with {kernel}, transformers {work / best:.3g}"
    report.add(f"{name}, speed", "info", f"{1000 * ours:.1f} ms, {rates}: {best / ours:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="save the results here")
    options, report, began = parser.parse_args(), Report(), time.monotonic()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = torch.cuda.get_device_name() if ON_GPU else "no GPU"
    report.add("device", "info", f"{device}, torch {torch.__version__}")
    picked = {dtype: check_kernels(report, label, dtype) for label, dtype in DTYPES.items()}
    families = cases(layers=27, copies=8) if ON_GPU else small_cases()
    for name, case in families.items():
        with report.attempt(name):
            check_parity(report, name, case, picked)

    dtype = getattr(torch, auto_dtype(DEVICE)) if ON_GPU else torch.float16
    kimi = families["Kimi-VL" if ON_GPU else "Kimi"]
    with report.attempt("streams"):
        check_streams(report, runner_of(kimi, dtype, *picked[dtype]), kimi.units)
    with report.attempt("out of memory"):
        units = kimi.units * (1 if ON_GPU else 2)
        check_memory(report, runner_of(kimi, dtype, *picked[dtype]), units)
    report.add("matrix product", "info", f"{towers.matrix_teraflops(dtype):.3g} TFLOP/s")
    for name, case in families.items() if ON_GPU else [("Kimi", kimi)]:
        with report.attempt(f"{name}, speed"):
            measure_speed(report, name, case, dtype, *picked[dtype])

    if options.json:
        report.save(options.json, device=device)
    print(f"{len(report.failed)} checks failed, in {time.monotonic() - began:.0f} s.")
    sys.exit(bool(report.failed))


if __name__ == "__main__":
    main()
