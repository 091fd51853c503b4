"""Linear layers, by the quickest matrix product that their device has."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

TYPICAL_ROWS = 1024


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def then_gelu(self, x: Tensor) -> Tensor:
        """The tanh form."""
        return functional.gelu(self(x), approximate="tanh")


class OneDnnLinear(Linear):
    """By the operator that torch.compile emits. torch's default, MKL, is slow on AMD's CPUs."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._then(x, "none", "")

    def then_gelu(self, x: Tensor) -> Tensor:
        return self._then(x, "gelu", "tanh")

    def _then(self, x: Tensor, activation: str, form: str) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self.weight, self.bias, activation, [], form
        )
        return output


def linear_layer(weight: Tensor, bias: Tensor | None) -> Linear:
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    # Half precision must round as the references do, and a fused activation would not.
    if on_x86 and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return OneDnnLinear(torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), bias)
    return Linear(weight, bias)
