"""Qwen3.5's linear attention on a CPU, in dtypes other than bfloat16, which vLLM's kernel refuses.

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
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

# Without their decorators, which swap in GPU kernels wherever those are installed.
_BY_CHUNK = unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
_BY_TOKEN = unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)


def install() -> None:
    """Call this before the model is built, which is when vLLM registers the operator."""
    gdn_attention.cpu_gdn_attention_core = _core


def _core(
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
    starts = batch.non_spec_query_start_loc.tolist()
    slots = batch.non_spec_state_indices_tensor.tolist()
    for index in range(batch.num_decodes + batch.num_prefills):  # decoding sequences come first
        tokens, slot = slice(starts[index], starts[index + 1]), slots[index]
        if index >= batch.num_decodes and not batch.has_initial_state[index]:
            recent_inputs[slot].zero_()
            states[slot].zero_()
        mixed = _convolve(layer, mixed_qkv[tokens], recent_inputs[slot])
        core_attn_out[tokens] = _attend(layer, mixed, a[tokens], b[tokens], states[slot])


def _convolve(layer: Any, inputs: Tensor, recent: Tensor) -> Tensor:
    """A causal convolution along the tokens. Moves the newest inputs into `recent`."""
    history = torch.cat([recent, inputs.T], dim=1)
    recent.copy_(history[:, -recent.shape[1] :])
    windows = history.unfold(1, layer.conv_kernel_size, 1)
    # On some CPUs vLLM repacks the weight for its own kernel, and keeps the original aside.
    weight = getattr(layer.conv1d, "_cpu_unpacked_conv_weight", layer.conv1d.weight)
    return functional.silu((windows * weight.view(len(windows), 1, -1)).sum(-1)).T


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
