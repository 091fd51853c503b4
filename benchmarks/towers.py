"""The towers at their real sizes, with random weights, against transformers.

Needs only torch, transformers and this tree: PYTHONPATH=services python -m benchmarks.towers

Ours starts from uint8 pixels, and transformers from floats. The images are in `tower_cases`.
"""

import argparse
import ctypes
import statistics
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import ratios
from benchmarks.tower_cases import DEVICE, ON_GPU, cases, kimi, random_pixels, random_tensors
from chiasm.models.native.layers.attention import KERNELS
from chiasm.models.native.layers.runner import TowerRunner, auto_dtype
from chiasm.models.native.layers.steps import PLAIN
from chiasm.models.native.layers.tuning import Bench, try_kernels, try_steps

HEAD_SIZE = 72


def ours(case, kernel, dtype, device=DEVICE, steps=PLAIN):
    """From uint8 pixels on the host, which transformers' side is spared."""
    runner = TowerRunner(case.vision, random_tensors(case, device, dtype), KERNELS[kernel], steps)
    return partial(runner, case.units, random_pixels(case.units))


def theirs(case, attention, dtype):
    with DEVICE:
        model = transformers.AutoModel.from_config(case.config, dtype=dtype)
    model.set_attn_implementation({"vision_config": attention})
    inputs = case.inputs(partial(torch.randn, device=DEVICE, dtype=dtype))
    return torch.inference_mode()(partial(model.eval().get_image_features, *inputs))


def seconds(work):
    def finished():
        work()
        if ON_GPU:
            torch.cuda.synchronize()

    return ratios.timed(finished)


def teraflop(case):
    with FlopCounterMode(display=False) as counter:
        ours(case, "sdpa", torch.float32, "meta")()
    return counter.get_total_flops() / 1e12


def peak_bytes(work):
    """Beyond what was held before."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def high_water_mark():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water_mark()
    work()
    return high_water_mark() - before


def matrix_teraflops(dtype):
    side = 8192 if ON_GPU else 2048 if dtype == torch.float32 else 256
    matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
    return 2 * side**3 / 1e12 / min(seconds(lambda: matrix @ matrix) for _ in range(8))


def their_attentions():
    return ["sdpa", *["flash_attention_2"] * (ON_GPU and bool(find_spec("flash_attn")))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=27, help="fewer, for a quick look")
    parser.add_argument("--copies", type=int, default=8 if ON_GPU else 1, help="of each mix")
    parser.add_argument("--dtype", default=auto_dtype(DEVICE))
    parser.add_argument("--only", default="", help="a part of a case's name")
    parser.add_argument("--memory-steps", type=int, default=5, help="doublings of one image")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    bench = Bench(DEVICE, dtype, HEAD_SIZE)
    trials = try_kernels(KERNELS if ON_GPU else {"sdpa": KERNELS["sdpa"]}, bench)
    kernels = [name for name, trial in trials.items() if not trial.problem]
    steps = try_steps(bench)[0] if ON_GPU else PLAIN

    print(torch.cuda.get_device_name() if ON_GPU else ratios.processor(), options.dtype)
    print(f"A plain matrix product: {matrix_teraflops(dtype):.3f} TFLOP/s")

    ratios.heading("Tower", "transformers, ms", "Chiasm, ms", "Ratio", "Kernel", "TFLOP/s")
    for name, case in cases(options.layers, options.copies).items():
        if options.only not in name:
            continue
        sides = [ours(case, kernel, dtype, steps=steps) for kernel in kernels]
        sides += [theirs(case, attention, dtype) for attention in their_attentions()]
        for work in sides if ON_GPU else []:  # kernels load on first use
            seconds(work)
        rounds = [[1000 * seconds(work) for work in sides] for _ in range(options.rounds)]
        best = [min(times[len(kernels) :]) for times in rounds]
        for kernel, times in zip(kernels, zip(*rounds, strict=True), strict=False):
            rate = 1000 * teraflop(case) / statistics.median(times)
            ratios.row(name, best, times, kernel, f"{rate:.3f}")

    ratios.heading("Patches in one Kimi image", "Peak MiB", "KiB a patch")
    for rows in (8 * 2**step for step in range(options.memory_steps)):
        peak = peak_bytes(
            ours(kimi(1, 2048, [(128 * 14, rows * 14)]), kernels[0], dtype, steps=steps)
        )
        print(f"| {128 * rows} | {peak / 2**20:.0f} | {peak / 1024 / (128 * rows):.0f} |")


if __name__ == "__main__":
    main()
