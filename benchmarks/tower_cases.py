"""Each family's tower with random weights, at its real size or at a small one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

from chiasm.models.checkpoint.shapes import SiglipConfig
from chiasm.models.native.aria import architecture as aria
from chiasm.models.native.kimi.architecture import MoonVitConfig
from chiasm.models.native.qwen import architecture as qwen
from chiasm.models.native.smolvlm.architecture import TowerConfig
from chiasm.models.vision import Vision
from chiasm.tools.verify import reference_tower
from chiasm.wire.types import UnitShape

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
HALF = (0.5,) * 3
REAL = (1152, 4304, 16)  # the width, the MLP's and the heads of every tower but SmolVLM-256M's
SMALL = (144, 192, 2)  # with the same head size
NO_LANGUAGE = reference_tower.NO_LANGUAGE | {"num_attention_heads": 1, "num_key_value_heads": 1}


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


def kimi(layers, output_width, image_sizes, scale=REAL):
    width, mlp_width, heads = scale
    projector = tuple(f"mm_projector.{name}" for name in ("pre_norm", "proj.0", "proj.2"))
    tower = MoonVitConfig(width, mlp_width, layers, heads, 14, 2, (64, 64), projector, 1e-5)
    config = transformers.Kimi_K25Config(
        projection_hidden_size=width,
        vision_config=sizes(tower),
        text_config=NO_LANGUAGE | {"hidden_size": output_width},
    )
    grids = torch.tensor([(1, height // 14, width // 14) for width, height in image_sizes])
    return Case(
        tower.vision(output_width, HALF, HALF),
        [UnitShape(1, height, width, height * width // 28**2) for width, height in image_sizes],
        config,
        lambda pixels: [pixels(int(grids.prod(1).sum()), 3, 14, 14), grids.to(DEVICE)],
    )


def aria_case(layers, side, heights, scale=REAL):
    siglip = SiglipConfig(*scale[:2], layers, scale[2], 980, 14, 1e-6)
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


def qwen_case(layers, output_width, image_sizes, scale=REAL, deepstack=(8, 16, 24)):
    settings = transformers.Qwen3VLVisionConfig(
        **dict(zip(("hidden_size", "intermediate_size", "num_heads"), scale, strict=True)),
        depth=layers,
        out_hidden_size=output_width,
        deepstack_visual_indexes=[index for index in deepstack if index < layers],
    ).to_dict()
    kind = transformers.Qwen3VLConfig if deepstack else transformers.Qwen3_5Config
    del settings["model_type"]
    config = kind(vision_config=settings, text_config=NO_LANGUAGE | {"hidden_size": output_width})
    grids = torch.tensor([(1, height // 16, width // 16) for width, height in image_sizes])
    return Case(
        qwen.TowerConfig.parse(settings).vision(HALF, HALF),
        [UnitShape(1, height, width, height * width // 32**2) for width, height in image_sizes],
        config,
        lambda pixels: [pixels(int(grids.prod(1).sum()), 3 * 2 * 16 * 16), grids.to(DEVICE)],
    )


def cases(layers, copies):
    small = SiglipConfig(768, 3072, min(layers, 12), 12, 512, 16, 1e-6)
    large = SiglipConfig(*REAL[:2], layers, REAL[2], 384, 14, 1e-6)
    mix = [(224, 224), (448, 252), (644, 476)] * copies
    qwen_mix = [(256, 256), (512, 288), (736, 544)] * copies
    screenshot = {"Kimi-K2.5, 1080p": kimi(layers, 7168, [(1932, 1092)])} if ON_GPU else {}
    return screenshot | {
        "SmolVLM2-256M": smolvlm(small, 4, 576, 2 * copies),
        "SmolVLM2-2.2B": smolvlm(large, 3, 2048, 2 * copies),
        "Kimi-VL": kimi(layers, 2048, mix),
        "Kimi-K2.5": kimi(layers, 7168, mix),
        "Qwen3-VL-30B": qwen_case(layers, 2048, qwen_mix),
        "Qwen3.5-35B": qwen_case(layers, 2048, qwen_mix, deepstack=()),
        "Aria at 490, 1:1 and 4:3": aria_case(layers, 490, [490, 378] * copies),
        "Aria at 980, 16:9": aria_case(layers, 980, [560] * copies),
    }


def small_cases():
    """For Triton's interpreter, which takes milliseconds for each patch."""
    siglip = SiglipConfig(*SMALL[:2], 2, SMALL[2], 64, 16, 1e-6)
    return {
        "SmolVLM2": smolvlm(siglip, 2, 64, 2),
        "Kimi": kimi(2, 64, [(84, 28), (28, 56)], SMALL),
        "Qwen3-VL": qwen_case(2, 64, [(96, 32), (32, 64)], SMALL, deepstack=(0,)),
        "Qwen3.5": qwen_case(2, 64, [(96, 32), (32, 64)], SMALL, deepstack=()),
        "Aria": aria_case(2, 490, [14, 28], SMALL),
    }


def random_tensors(case, device, dtype):
    """Scaled so that every layer, and every position, matters to the result."""
    torch.manual_seed(0)
    tensors = {}
    for name, shape in case.vision.tensors.items():
        values = torch.randn(shape, device=device)
        if "pos" in name and len(shape) > 1:
            values *= 0.5
        elif len(shape) > 1:
            values *= values[0].numel() ** -0.5
        else:
            values = 0.1 * values + name.endswith("weight")
        tensors[name] = values.to(dtype)
    return tensors


def random_pixels(units):
    return [torch.randint(256, (unit.num_bytes,), dtype=torch.uint8) for unit in units]
