"""Our preprocessing and towers, without the services around them."""

import torch

from chiasm.encoder.weights import read_vision_tensors
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.native.layers.attention import sdpa
from chiasm.models.native.layers.runner import TowerRunner
from chiasm.models.registry import load_family


def family_of(model):
    return load_family(Checkpoint(str(model)))


def runner_of(model, dtype=torch.float32, device="cpu"):
    checkpoint = Checkpoint(str(model))
    family = load_family(checkpoint)
    tensors = read_vision_tensors(checkpoint, family, torch.device(device), dtype)
    return TowerRunner(family.vision, tensors, sdpa)


def cut(plan, *frames):
    """Each unit's shape and pixels."""
    return list(zip(plan.layout.units, plan.cut(iter(frames)), strict=True))


def encode(runner, units):
    """Packs the units into one batch."""
    return runner([shape for shape, _ in units], [torch.tensor(pixels) for _, pixels in units])
