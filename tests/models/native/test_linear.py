"""Each kind of linear layer, whichever one this CPU would be given."""

import pytest
import torch
from torch.nn import functional

from chiasm.models.native.layers.linear import Avx2Linear, Linear, OneDnnLinear


@pytest.mark.parametrize("kind", [Linear, OneDnnLinear, Avx2Linear])
def test_gelu_is_the_tanh_form_at_every_size_and_gives_no_denormal_number(kind):
    extremes = torch.tensor([-1e6, -300, 0, 1e-20, 300, 1e6, 1e20, 6e4])
    values = torch.cat([torch.linspace(-15, 15, 2400), extremes]).view(-1, 8)
    given = values.clone()
    actual = kind(torch.eye(8), torch.zeros(8)).then_gelu(given)
    expected = functional.gelu(values.double(), approximate="tanh")
    torch.testing.assert_close(actual.double(), expected, atol=2e-6, rtol=1e-6)
    assert actual[actual != 0].abs().min() >= torch.finfo(torch.float32).tiny
    assert torch.equal(given, values)
