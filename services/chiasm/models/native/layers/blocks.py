"""Inference-only layers, built straight from a checkpoint's tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from chiasm.models.native.layers.attention import Kernel, Segments
from chiasm.models.native.layers.linear import Linear, linear_layer
from chiasm.models.native.layers.steps import PLAIN, LayerNorm, Rotary, Steps
from chiasm.wire.types import UnitShape

# On a CPU the MLP runs on this many rows at a time. Larger buffers would be mapped, and
# page-faulted in, anew by every layer.
CPU_MLP_ROWS = 1024


class Tower(Protocol):
    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> Tensor:
        """Takes normalised patches [all patches, 3 * patch * patch], each unit's in frame, row,
        column order. Returns the units' embeddings, packed likewise: [all rows, width]."""


class Weights:
    """A checkpoint's tensors. Each is handed out once, so that fusing some frees the originals."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def tensor(self, name: str) -> Tensor:
        return self._tensors.pop(name)

    def linear(self, name: str) -> Linear:
        """A linear layer, or a convolution whose stride is its size, which is linear in patches."""
        weight = self.tensor(f"{name}.weight").flatten(1)
        return linear_layer(weight, self._tensors.pop(f"{name}.bias", None))

    def fused_linear(self, *names: str) -> Linear:
        weight, bias = (
            torch.cat([self.tensor(f"{name}.{kind}") for name in names])
            for kind in ("weight", "bias")
        )
        return linear_layer(weight, bias)

    def layer_norm(self, name: str, eps: float) -> LayerNorm:
        return LayerNorm(self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias"), eps)


@dataclass(frozen=True)
class Block:
    """A pre-norm transformer block with a tanh-GELU MLP."""

    attention_norm: LayerNorm
    qkv: Linear
    out: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear
    num_heads: int
    kernel: Kernel
    steps: Steps = PLAIN

    def __call__(
        self,
        x: Tensor,
        segments: Segments,
        rotate: Rotary | Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Updates `x` in place. `rotate` maps queries and keys, [patches, 2, heads, head size]."""
        steps = self.steps
        qkv = self.qkv(steps.add_and_norm(x, None, self.attention_norm))
        both, value = qkv.view(len(x), 3, self.num_heads, -1).split([2, 1], 1)
        if rotate:
            both = steps.rotate(both, rotate) if isinstance(rotate, Rotary) else rotate(both)
        attended = self.kernel(both[:, 0], both[:, 1], value[:, 0], segments, segments)
        del qkv, both, value
        normed = steps.add_and_norm(x, self.out(attended.flatten(1)), self.mlp_norm)
        del attended
        pieces = math.ceil(len(x) / CPU_MLP_ROWS) if x.is_cpu else 1
        for rows, inputs in zip(x.tensor_split(pieces), normed.tensor_split(pieces), strict=True):
            rows += self.down(steps.linear_gelu(inputs, self.up))
        return x


def merge_squares(grid: Tensor, side: int) -> Tensor:
    """[rows, columns, width] -> [squares, side * side * width], both in row-major order."""
    rows, columns, width = grid.shape
    squares = grid.view(rows // side, side, columns // side, side, width).transpose(1, 2)
    return squares.reshape(-1, side * side * width)
