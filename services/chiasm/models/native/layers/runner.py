"""A family's tower on a device: uint8 pixels in, embeddings out."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from chiasm.models.native.layers.attention import Kernel
from chiasm.models.native.layers.blocks import Tower, Weights
from chiasm.models.native.layers.copies import Copier, CudaCopier
from chiasm.models.native.layers.steps import PLAIN, Steps
from chiasm.models.vision import Vision
from chiasm.wire.types import UnitShape


def auto_dtype(device: torch.device) -> str:
    # Always float32 on a CPU, even one with bfloat16: pools on different machines must each arrive
    # at the same dtype.
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


class TowerRunner:
    def __init__(
        self, vision: Vision[Any], tensors: dict[str, Tensor], kernel: Kernel, steps: Steps = PLAIN
    ) -> None:
        """Takes ownership of the tensors. Their device and dtype become the tower's."""
        first = next(iter(tensors.values()))
        self.device, self.dtype = first.device, first.dtype
        self.copier = (CudaCopier if self.device.type == "cuda" else Copier)(self.device)
        self._patch_size = vision.patch_size
        module = import_module(f"{vision.package}.tower")
        self._tower: Tower = module.Tower(vision.config, Weights(tensors), kernel, steps)
        self._mean = torch.tensor(vision.mean, device=self.device).view(3, 1, 1)
        self._std = torch.tensor(vision.std, device=self.device).view(3, 1, 1)

    @torch.inference_mode()
    def __call__(self, units: Sequence[UnitShape], pixels: Sequence[Tensor]) -> list[Tensor]:
        """Takes each unit's uint8 pixels on the host, and leaves its embedding on the device.

        Nothing here waits for a GPU."""
        embeddings = self._tower(self.patches(units, pixels), units)
        return list(embeddings.split([unit.num_rows for unit in units]))

    def patches(self, units: Sequence[UnitShape], pixels: Sequence[Tensor]) -> Tensor:
        """[all patches, 3 * patch * patch], normalised in float32 and then cast."""
        patch = self._patch_size
        pieces = []
        for unit, data in zip(units, self.copier.upload(pixels), strict=True):
            # As in a convolution, pixels beyond the last whole patch are left out.
            rows, columns = unit.height // patch, unit.width // patch
            frames = data.view(-1, unit.height, unit.width, 3)[:, : rows * patch, : columns * patch]
            grid = frames.reshape(-1, patch, columns, patch, 3).permute(0, 2, 4, 1, 3)
            pieces.append(grid.reshape(-1, 3, patch, patch))
        scaled = torch.cat(pieces).float().div_(255)
        return scaled.sub_(self._mean).div_(self._std).flatten(1).to(self.dtype)
