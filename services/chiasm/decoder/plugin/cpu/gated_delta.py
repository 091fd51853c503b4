"""Qwen3.5's linear attention on a CPU.

The rule itself is transformers'. This keeps each sequence's state in vLLM's cache between steps.
"""

from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

# Without their decorators, which swap in GPU kernels wherever those are installed.
_BY_CHUNK = unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
_BY_TOKEN = unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)


def core(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:  # a profiling run
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    if not batch.num_actual_tokens:
        return
    recent_inputs, states = layer.kv_cache
    if not is_conv_state_dim_first():
        recent_inputs = recent_inputs.transpose(1, 2)
    recent_inputs = recent_inputs[..., : layer.conv_kernel_size - 1]  # any more is for drafts
    starts = batch.non_spec_query_start_loc.tolist()
    slots = batch.non_spec_state_indices_tensor.tolist()

    def advance(start: int, end: int, slot: int) -> None:
        if start < end:
            tokens = slice(start, end)
            mixed = _convolve(layer, mixed_qkv[tokens], recent_inputs[slot])
            core_attn_out[tokens] = _attend(layer, mixed, a[tokens], b[tokens], states[slot])

    for index in range(batch.num_decodes + batch.num_prefills):  # decoding sequences come first
        start, slot = starts[index], slots[index]
        if index >= batch.num_decodes and not batch.has_initial_state[index]:
            recent_inputs[slot].zero_()
            states[slot].zero_()
        # The prefix cache may want the state from the middle of the step.
        if batch.checkpoint and (offset := batch.checkpoint.offsets[index]):
            advance(start, start + offset, slot)
            start += offset
            if (saved := int(batch.checkpoint.state_indices[index])) != NULL_BLOCK_ID:
                recent_inputs[saved], states[saved] = recent_inputs[slot], states[slot]
        advance(start, starts[index + 1], slot)


def _convolve(layer: Any, inputs: Tensor, recent: Tensor) -> Tensor:
    """A causal convolution along the tokens. Moves the newest inputs into `recent`."""
    history = torch.cat([recent, inputs.T], dim=1)
    recent.copy_(history[:, -recent.shape[1] :])
    windows = history.unfold(1, layer.conv_kernel_size, 1)
    weight = layer.conv1d.weight.view(len(windows), 1, -1)
    return functional.silu((windows * weight).sum(-1)).T


def _attend(layer: Any, mixed: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Tensor:
    """Applies the gated delta rule, and updates `state`: [heads, values, keys] in vLLM."""
    num_heads, group = len(state), layer.num_v_heads // layer.num_k_heads
    key_width = num_heads // group * layer.head_k_dim
    queries, keys, values = mixed[None].tensor_split([key_width, 2 * key_width], dim=-1)
    rule = _BY_CHUNK if len(mixed) > 1 else _BY_TOKEN
    outputs, new_state = rule(
        queries.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(group, dim=2),
        keys.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(group, dim=2),
        values.unflatten(-1, (num_heads, -1)),
        g=(-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias))[None],
        beta=b.sigmoid()[None],
        initial_state=state.mT[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    state.copy_(new_state[0].mT)
    attended: Tensor = outputs[0]
    return attended
