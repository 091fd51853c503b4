"""Which attention kernel and which fused steps an encoder uses."""

import logging
from dataclasses import dataclass

import torch

from chiasm.encoder.settings import EncoderOptions
from chiasm.models.family import NativeFamily
from chiasm.models.native.layers.attention import KERNELS
from chiasm.models.native.layers.steps import PLAIN, Steps
from chiasm.models.native.layers.trials import Trial
from chiasm.models.native.layers.tuning import Bench, quickest, try_kernels, try_steps
from chiasm.runtime.errors import StartupError

log = logging.getLogger(__name__)

# A screenshot and a small picture, a little larger in each of the timed batches.
TIMED_SIZES = [[(1920 + 64 * n, 1080), (640, 480 + 32 * n)] for n in range(4)]


@dataclass(frozen=True)
class Kernels:
    attention: str
    steps: Steps
    attention_trials: dict[str, Trial]
    step_trials: dict[str, Trial]


def pick_kernels(
    family: NativeFamily, options: EncoderOptions, device: torch.device, dtype: torch.dtype
) -> Kernels:
    on_gpu, asked_for = device.type == "cuda", options.attention_kernel
    bench = Bench(device, dtype, family.vision.head_size, _batches(family) if on_gpu else ())
    trials = {} if asked_for == "auto" else try_kernels({asked_for: KERNELS[asked_for]}, bench)
    if not quickest(trials):
        if trials:
            log.warning("--attention-kernel %s cannot be used, so another is chosen", asked_for)
        others = [name for name in (KERNELS if on_gpu else ["sdpa"]) if name not in trials]
        trials |= try_kernels({name: KERNELS[name] for name in others}, bench)
    if not (attention := quickest(trials)):
        problems = "; ".join(f"{name}: {trial.problem}" for name, trial in trials.items())
        raise StartupError(f"no attention kernel works on {device} in {dtype} ({problems})")
    steps, step_trials = try_steps(bench) if on_gpu and options.fused_steps else (PLAIN, {})
    if on_gpu:
        torch.cuda.empty_cache()
    return Kernels(attention, steps, trials, step_trials)


def _batches(family: NativeFamily) -> list[list[int]]:
    return [
        [
            unit.num_patches(family.vision.patch_size)
            for size in sizes
            for unit in family.media.plan_image(size).layout.units
        ]
        for sizes in TIMED_SIZES
    ]
