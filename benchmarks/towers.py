"""The towers at their real sizes, with random weights, against transformers.

Needs only torch, transformers and this tree: PYTHONPATH=services python -m benchmarks.towers
"""

import argparse
import ctypes
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import ratios
from chiasm.models.aria import architecture as aria
from chiasm.models.kimi.architecture import MoonVitConfig
from chiasm.models.layers.attention import KERNELS, choose_kernel
from chiasm.models.layers.runner import TowerRunner, auto_dtype
from chiasm.models.qwen import architecture as qwen
from chiasm.models.shapes import SiglipConfig
from chiasm.models.smolvlm.architecture import TowerConfig
from chiasm.models.vision import Vision
from chiasm.units import UnitShape

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
HALF = (0.5,) * 3
WIDTH, MLP_WIDTH, HEADS = 1152, 4304, 16  # of every tower but SmolVLM-256M's
# transformers builds a language model too, which is never run here.
NO_LANGUAGE = {"num_hidden_layers": 0, "vocab_size": 8, "pad_token_id": 0, "num_attention_heads": 1}
NO_LANGUAGE |= {"num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0}


@dataclass
class Case:
    vision: Vision
    units: list[UnitShape]
    config: transformers.PreTrainedConfig
    # From a function that makes random pixels to the arguments of get_image_features.
    inputs: Callable


def sizes(config):
    return {
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "patch_size": config.patch_size,
    }


def smolvlm(siglip, merge_side, output_width, num_tiles):
    side = siglip.image_size
    config = transformers.SmolVLMConfig(
        vision_config=sizes(siglip) | {"image_size": side},
        text_config=NO_LANGUAGE | {"hidden_size": output_width},
        scale_factor=merge_side,
    )
    return Case(
        TowerConfig(siglip, merge_side).vision(output_width, HALF, HALF),
        [UnitShape(1, side, side, (siglip.side // merge_side) ** 2)] * num_tiles,
        config,
        lambda pixels: [pixels(1, num_tiles, 3, side, side)],
    )


def kimi(layers, output_width, image_sizes):
    tower = MoonVitConfig(
        WIDTH, MLP_WIDTH, layers, HEADS, 14, 2, (64, 64), ("norm", "a", "b"), 1e-5
    )
    config = transformers.Kimi_K25Config(
        vision_config=sizes(tower), text_config=NO_LANGUAGE | {"hidden_size": output_width}
    )
    grids = torch.tensor([(1, height // 14, width // 14) for width, height in image_sizes])
    return Case(
        tower.vision(output_width, HALF, HALF),
        [UnitShape(1, height, width, height * width // 28**2) for width, height in image_sizes],
        config,
        lambda pixels: [pixels(int(grids.prod(1).sum()), 3, 14, 14), grids.to(DEVICE)],
    )


def aria_case(layers, side, heights):
    siglip = SiglipConfig(WIDTH, MLP_WIDTH, layers, HEADS, 980, 14, 1e-6)
    config = transformers.AriaConfig(
        vision_config=sizes(siglip) | {"image_size": 980},
        text_config=NO_LANGUAGE | {"hidden_size": 2560, "model_type": "aria_text"},
    )
    real = (torch.arange(side)[:, None] < torch.tensor(heights)[:, None, None]).expand(-1, -1, side)
    return Case(
        aria.vision(siglip, 256, 2560, HALF, HALF),
        [UnitShape(1, height, side, {490: 128, 980: 256}[side]) for height in heights],
        config,
        lambda pixels: [pixels(len(heights), 3, side, side), real.to(DEVICE)],
    )


def qwen_case(layers, output_width, image_sizes):
    settings = transformers.Qwen3VLVisionConfig(
        depth=layers,
        out_hidden_size=output_width,
        deepstack_visual_indexes=[index for index in (8, 16, 24) if index < layers],
    ).to_dict()
    config = transformers.Qwen3VLConfig(
        vision_config=settings, text_config=NO_LANGUAGE | {"hidden_size": output_width}
    )
    grids = torch.tensor([(1, height // 16, width // 16) for width, height in image_sizes])
    return Case(
        qwen.TowerConfig.parse(settings).vision(HALF, HALF),
        [UnitShape(1, height, width, height * width // 32**2) for width, height in image_sizes],
        config,
        lambda pixels: [pixels(int(grids.prod(1).sum()), 3 * 2 * 16 * 16), grids.to(DEVICE)],
    )


def cases(layers, copies):
    small = SiglipConfig(768, 3072, min(layers, 12), 12, 512, 16, 1e-6)
    large = SiglipConfig(WIDTH, MLP_WIDTH, layers, HEADS, 384, 14, 1e-6)
    mix = [(224, 224), (448, 252), (644, 476)] * copies
    return {
        "SmolVLM2-256M": smolvlm(small, 4, 576, 2 * copies),
        "SmolVLM2-2.2B": smolvlm(large, 3, 2048, 2 * copies),
        "Kimi-VL": kimi(layers, 2048, mix),
        "Kimi-K2.5": kimi(layers, 7168, mix),
        "Qwen3-VL-30B": qwen_case(layers, 2048, [(256, 256), (512, 288), (736, 544)] * copies),
        "Aria at 490, 1:1 and 4:3": aria_case(layers, 490, [490, 378] * copies),
        "Aria at 980, 16:9": aria_case(layers, 980, [560] * copies),
    }


def ours(case, kernel, dtype, device=DEVICE):
    """From uint8 pixels on the host, which transformers' side is spared."""
    tensors = {
        name: torch.empty(shape, device=device, dtype=dtype).normal_(std=0.02)
        for name, shape in case.vision.tensors.items()
    }
    pixels = [
        torch.randint(256, (unit.num_bytes,), dtype=torch.uint8, device="cpu")
        for unit in case.units
    ]
    return partial(TowerRunner(case.vision, tensors, KERNELS[kernel]), case.units, pixels)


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


def usable_kernels(dtype):
    for name in KERNELS if ON_GPU else ["sdpa"]:
        candidates = {name: KERNELS[name], "sdpa": KERNELS["sdpa"]}
        if choose_kernel(candidates, WIDTH // HEADS, DEVICE, dtype) == name:
            yield name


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
    kernels = list(usable_kernels(dtype))
    attentions = ["sdpa", *["flash_attention_2"] * (ON_GPU and bool(find_spec("flash_attn")))]

    side = 8192 if ON_GPU else 2048
    matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
    product = 2 * side**3 / 1e12 / min(seconds(lambda: matrix @ matrix) for _ in range(8))
    print(torch.cuda.get_device_name() if ON_GPU else ratios.processor(), options.dtype)
    print(f"A plain matrix product: {product:.3f} TFLOP/s")

    ratios.heading("Tower", "transformers, ms", "Chiasm, ms", "Ratio", "Kernel", "TFLOP/s")
    for name, case in cases(options.layers, options.copies).items():
        if options.only not in name:
            continue
        sides = [ours(case, k, dtype) for k in kernels] + [
            theirs(case, a, dtype) for a in attentions
        ]
        for work in sides if ON_GPU else []:  # kernels load on first use
            seconds(work)
        rounds = [[1000 * seconds(work) for work in sides] for _ in range(options.rounds)]
        best = [min(times[len(kernels) :]) for times in rounds]
        for kernel, times in zip(kernels, zip(*rounds, strict=True), strict=False):
            rate = 1000 * teraflop(case) / statistics.median(times)
            ratios.row(name, best, times, kernel, f"{rate:.3f}")

    ratios.heading("Patches in one Kimi image", "Peak MiB", "KiB a patch")
    for rows in (8 * 2**step for step in range(options.memory_steps)):
        peak = peak_bytes(ours(kimi(1, 2048, [(128 * 14, rows * 14)]), kernels[0], dtype))
        print(f"| {128 * rows} | {peak / 2**20:.0f} | {peak / 1024 / (128 * rows):.0f} |")


if __name__ == "__main__":
    main()
