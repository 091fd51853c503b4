"""Inference-only layers, built straight from a checkpoint's tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.layers.attention import Kernel, Segments
from chiasm.models.layers.linear import Linear, linear_layer
from chiasm.units import UnitShape

# On a CPU, larger buffers are mapped and faulted in anew by every layer.
CPU_MLP_ROWS = 1024


class Tower(Protocol):
    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> Tensor:
        """Takes normalised patches [all patches, 3 * patch * patch], each unit's in frame, row,
        column order. Returns the units' embeddings, packed likewise: [all rows, width]."""


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class Weights:
    """Hands each tensor out once, so that fusing some frees the originals."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def tensor(self, name: str) -> Tensor:
        return self._tensors.pop(name)

    def linear(self, name: str) -> Linear:
        """Also for a convolution whose stride is its size, which is a linear map of patches."""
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

    def __call__(
        self, x: Tensor, segments: Segments, rotate: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Updates `x` in place. `rotate` maps queries and keys, [patches, 2, heads, head size]."""
        qkv = self.qkv(self.attention_norm(x)).view(len(x), 3, self.num_heads, -1)
        query, key = (rotate(qkv[:, :2]) if rotate else qkv[:, :2]).unbind(1)
        x += self.out(self.kernel(query, key, qkv[:, 2], segments, segments).flatten(1))
        del qkv, query, key
        for rows in x.tensor_split(math.ceil(len(x) / CPU_MLP_ROWS) if x.is_cpu else 1):
            rows += self.down(self.up.then_gelu(self.mlp_norm(rows)))
        return x


def merge_squares(grid: Tensor, side: int) -> Tensor:
    """[rows, columns, width] -> [squares, side * side * width], both in row-major order."""
    rows, columns, width = grid.shape
    squares = grid.view(rows // side, side, columns // side, side, width).transpose(1, 2)
    return squares.reshape(-1, side * side * width)
