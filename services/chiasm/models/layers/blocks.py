"""Inference-only layers, built straight from a checkpoint's tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.layers.attention import Kernel, Segments
from chiasm.units import UnitShape

# On a CPU, larger buffers are mapped and faulted in anew by every layer.
CPU_MLP_ROWS = 1024
CPU_GELU_ROWS = 256
GELU_A = torch.tensor(math.sqrt(8 / math.pi))
GELU_B = 0.044715 * math.sqrt(8 / math.pi)


class Tower(Protocol):
    def __call__(self, patches: Tensor, units: Sequence[UnitShape]) -> Tensor:
        """Takes normalised patches [all patches, 3 * patch * patch], each unit's in frame, row,
        column order. Returns the units' embeddings, packed likewise: [all rows, width]."""


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def add_to(self, target: Tensor, x: Tensor) -> None:
        if x.is_cpu and x.dtype == torch.float32 and self.bias is not None:
            target.addmm_(x, self.weight.T).add_(self.bias)  # with no buffer to fault in
        else:  # half precision must round as the references do
            target += self(x)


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
        return Linear(weight, self._tensors.pop(f"{name}.bias", None))

    def fused_linear(self, *names: str) -> Linear:
        weight, bias = (
            torch.cat([self.tensor(f"{name}.{kind}") for name in names])
            for kind in ("weight", "bias")
        )
        return Linear(weight, bias)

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
        self.out.add_to(x, self.kernel(query, key, qkv[:, 2], segments, segments).flatten(1))
        del qkv, query, key
        for rows in x.tensor_split(math.ceil(len(x) / CPU_MLP_ROWS) if x.is_cpu else 1):
            self.down.add_to(rows, _gelu(self.up(self.mlp_norm(rows))))
        return x


def _gelu(x: Tensor) -> Tensor:
    """The tanh form. It may overwrite `x`."""
    if not (x.is_cpu and x.dtype == torch.float32):
        return functional.gelu(x, approximate="tanh")
    # The same function as x * sigmoid(x * (a + b * x * x)), which a CPU does four times as fast.
    for rows in x.split(CPU_GELU_ROWS):
        rows *= torch.addcmul(GELU_A, rows, rows, value=GELU_B).mul_(rows).sigmoid_()
    return x


def merge_squares(grid: Tensor, side: int) -> Tensor:
    """[rows, columns, width] -> [squares, side * side * width], both in row-major order."""
    rows, columns, width = grid.shape
    squares = grid.view(rows // side, side, columns // side, side, width).transpose(1, 2)
    return squares.reshape(-1, side * side * width)
