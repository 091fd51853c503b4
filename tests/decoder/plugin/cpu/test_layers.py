"""Linear layers and experts, against sums in float64."""

import math
from types import SimpleNamespace

import pytest
import torch

from chiasm.decoder.plugin.cpu import experts, linear

GATES = {
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("shape", [(1, 24), (0, 24), (3, 40, 24)])
def test_a_linear_layer(dtype, tolerance, shape):
    weight, bias = torch.randn(10, 24).to(dtype), torch.randn(10).to(dtype)
    inputs = torch.randn(*shape[:-1], 48).to(dtype)[..., :24]  # as a split of a wider result
    expected = inputs.double() @ weight.double().T + bias
    actual = linear.multiply(linear.pack(weight.T), inputs, bias)
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "scheme",
    [
        {},
        {"symmetric": False},
        {"scale": torch.tensor(0.05)},
        {"scale": torch.tensor(0.04), "azp": torch.tensor(-30), "symmetric": False},
    ],
    ids=["dynamic", "dynamic asymmetric", "static", "static asymmetric"],
)
def test_an_int8_layer(scheme):
    inputs = torch.rand(5, 64) * 8 - 3
    inputs[0] = 0
    weight, scales, bias = (
        torch.randint(-127, 128, (64, 6)).char(),
        torch.rand(6, 1),
        torch.randn(6),
    )
    steps, scale, zero = linear.quantize_int8(inputs, **scheme)
    rounded = (steps.double() - (0 if zero is None else zero)) * scale
    assert ((rounded - inputs).abs() <= scale * 0.501).all()
    assert steps.dtype == torch.int8
    if "scale" not in scheme:  # the whole range is used
        assert (steps[1:].amax(1) == 127).all()
        assert bool((steps[1:].amin(1) == -128).all()) == (zero is not None)
    packed = linear.pack_int8(
        weight, scales, torch.float32, "scale" not in scheme, zero is not None
    )
    actual = linear.multiply_int8(packed, steps, torch.empty(5, 6), scale, zero, None, bias)
    expected = rounded @ (weight.double() * scales.T) + bias
    torch.testing.assert_close(actual.double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("held", [[0, 1, 2, 3], [3, 1]], ids=["all", "a worker's share"])
@pytest.mark.parametrize("already_weighted", [False, True])
def test_experts(gate, held, already_weighted):
    inputs, w1, w2 = torch.randn(5, 6), torch.randn(4, 2 * 7, 6), torch.randn(4, 6, 7)
    ids, weights = torch.tensor([[0, 1], [3, 2], [1, 3], [2, 0], [-1, -1]]).int(), torch.rand(5, 2)
    places = torch.tensor([held.index(e) if e in held else -1 for e in range(4)])
    out = torch.full((5, 6), torch.nan)
    experts.apply(
        None, out, inputs, w1[held], w2[held], weights, ids, SimpleNamespace(value=gate), 4,
        places if len(held) < 4 else None, None, None, None, None, None, already_weighted,
    )  # fmt: skip
    expected = torch.zeros(5, 6).double()
    for token, x in enumerate(inputs.double()):
        for expert, weight in zip(ids[token].tolist(), weights[token], strict=True):
            if expert in held:
                hidden = GATES[gate](w1[expert, :7].double() @ x) * (w1[expert, 7:].double() @ x)
                expected[token] += (
                    w2[expert].double() @ hidden * (1 if already_weighted else weight)
                )
    torch.testing.assert_close(out.double(), expected, atol=2e-5, rtol=0)
