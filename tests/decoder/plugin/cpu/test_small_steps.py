"""The NumPy forms, inside vLLM's layers, against torch's norm and complex numbers."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from chiasm.decoder.plugin.cpu.small_steps import MAX_TOKENS, rms_norm, rotate

pytestmark = pytest.mark.parametrize("num_tokens", [1, 5, MAX_TOKENS + 1])


@pytest.fixture(autouse=True)
def as_in_an_engine():
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.inference_mode():
        yield


@pytest.mark.parametrize("heads", [(), (3,)])
def test_the_norm(num_tokens, heads):
    layer = RMSNorm(48, eps=0.01)
    layer.weight.data.normal_()
    x, residual = torch.randn(2, num_tokens, *heads, 96)[..., ::2]
    expected = [torch.rms_norm(given, [48], layer.weight, 0.01) for given in (x, x + residual)]
    torch.testing.assert_close(rms_norm(layer, x), expected[0])
    total = x + residual
    torch.testing.assert_close(rms_norm(layer, x, residual), (expected[1], total))


def test_the_rotation(num_tokens):
    layer = RotaryEmbedding(16, 16, 128, 500, True, torch.float32)
    positions = torch.randint(128, (num_tokens,))
    given = torch.randn(num_tokens, 96).split([64, 16, 16], -1)[:2]
    angles = positions[:, None, None] * 500 ** -(torch.arange(8) / 8)
    expected = []
    for x in given:
        turned = torch.complex(*x.unflatten(1, (-1, 16)).chunk(2, -1)) * torch.exp(1j * angles)
        expected.append(torch.cat([turned.real, turned.imag], -1).flatten(1))
    torch.testing.assert_close(rotate(layer, positions, *given), expected, atol=1e-4, rtol=0)
