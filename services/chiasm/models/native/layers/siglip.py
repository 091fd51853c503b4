"""The SigLIP tower with stretched positions that SmolVLM and Aria share."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from chiasm.models.checkpoint.shapes import SiglipConfig
from chiasm.models.native.layers.attention import Kernel, Segments
from chiasm.models.native.layers.blocks import Block, Weights
from chiasm.models.native.layers.copies import to_device
from chiasm.models.native.layers.steps import PLAIN, Steps
from chiasm.wire.types import UnitShape


class Siglip:
    def __init__(
        self,
        config: SiglipConfig,
        weights: Weights,
        name: str,
        kernel: Kernel,
        steps: Steps = PLAIN,
    ) -> None:
        self._config = config
        self._embed = weights.linear(f"{name}.embeddings.patch_embedding")
        self._positions = weights.tensor(f"{name}.embeddings.position_embedding.weight")
        layers = [f"{name}.encoder.layers.{index}" for index in range(config.num_layers)]
        self._blocks = [
            Block(
                attention_norm=weights.layer_norm(f"{layer}.layer_norm1", config.eps),
                qkv=weights.fused_linear(*(f"{layer}.self_attn.{x}_proj" for x in "qkv")),
                out=weights.linear(f"{layer}.self_attn.out_proj"),
                mlp_norm=weights.layer_norm(f"{layer}.layer_norm2", config.eps),
                up=weights.linear(f"{layer}.mlp.fc1"),
                down=weights.linear(f"{layer}.mlp.fc2"),
                num_heads=config.num_heads,
                kernel=kernel,
                steps=steps,
            )
            for layer in layers
        ]

    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> tuple[Tensor, Segments]:
        """The last block's output, and where each unit lies in it."""
        patch, side = self._config.patch_size, self._config.side
        segments = Segments.of([unit.num_patches(patch) for unit in units], patches.device)
        index = torch.cat([_position_ids(u.height // patch, u.width // patch, side) for u in units])
        x = self._embed(patches) + self._positions[to_device(index, patches.device)]
        for block in self._blocks:
            x = block(x, segments)
        return x, segments


@lru_cache(maxsize=32)  # a GPU would wait for these, and most units have one of a few sizes
def _position_ids(rows: int, columns: int, side: int) -> Tensor:
    return (_stretch(rows, side)[:, None] * side + _stretch(columns, side)).flatten()


def _stretch(length: int, side: int) -> Tensor:
    """Spreads `length` patches over the table's side.

    This is index * side // length, but for float32 rounding at the boundaries. The rounding
    is the reference's, so it is kept, and it stays in float32 whatever the model's dtype.
    """
    step = 1 / side
    fractions = torch.arange(length, dtype=torch.float32) * (1.0 / torch.tensor(length))
    return torch.bucketize(fractions, torch.arange(step, 1.0, step), right=True)
