"""One step of LFM2's short convolution. vLLM has it in torch, but uses that only on ARM."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch


def update(
    x: Tensor,  # [requests, channels]
    conv_state: Tensor,  # [slots, channels, earlier tokens]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    pad_slot_id: int | None = None,
    **kwargs: Any,
) -> Tensor:
    assert query_start_loc is None, "each request has one new token"
    states = conv_state[conv_state_indices]
    output: Tensor = causal_conv1d_update_torch(x[..., None], states, weight, bias, activation)
    conv_state[conv_state_indices] = states
    return output[..., 0]
