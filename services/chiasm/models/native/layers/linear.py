"""Linear layers, by the quickest matrix product that their device has."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

TYPICAL_ROWS = 1024
GELU_ROWS = 128  # at a time, so that the steps between stay in the CPU's cache
GELU_SCALE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
MIN_GATE_LOGIT = -40  # far lower ones would give denormal numbers, which slow the next product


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
    """By the operator that torch.compile emits. With AVX-512 on AMD's CPUs, it is quicker than
    torch's default, MKL."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._then(x, "none", "")

    def then_gelu(self, x: Tensor) -> Tensor:
        return self._then(x, "gelu", "tanh")

    def _then(self, x: Tensor, activation: str, form: str) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self.weight, self.bias, activation, [], form
        )
        return output


class Avx2Linear(Linear):
    """With AVX2 alone, torch's default product is a sixth quicker than oneDNN's, and either
    library's GELU takes at least a fifth as long as the product that it follows."""

    def then_gelu(self, x: Tensor) -> Tensor:
        """The tanh form, by (1 + tanh(u)) / 2 = sigmoid(2u), since a sigmoid is far quicker."""
        output = self(x)
        for rows in output.split(GELU_ROWS):
            logits = rows.square().mul_(GELU_SCALE * GELU_CUBIC).add_(GELU_SCALE).mul_(rows)
            rows.mul_(logits.clamp_(min=MIN_GATE_LOGIT).sigmoid_())
        return output


def linear_layer(weight: Tensor, bias: Tensor | None) -> Linear:
    # Half precision must round as the references do, and a fused activation would not.
    if weight.is_cpu and weight.dtype == torch.float32:
        instructions = torch.backends.cpu.get_cpu_capability()
        if instructions == "AVX2":
            return Avx2Linear(weight, bias)
        if instructions == "AVX512" and torch.backends.mkldnn.is_available():
            return OneDnnLinear(torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), bias)
    return Linear(weight, bias)
