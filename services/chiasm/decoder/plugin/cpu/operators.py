"""Puts our operators where vLLM calls its compiled ones."""

from collections.abc import Callable
from typing import Any

from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

from chiasm.decoder.plugin.cpu import (
    batch,
    experts,
    gated_delta,
    latent_attention,
    linear,
    sampling,
    short_conv,
    small_steps,
)

# Ours take the same parameters as the functions that they replace, and a test compares them.
REPLACEMENTS: dict[Any, dict[str, Callable[..., Any]]] = {
    _cpu_ops: {
        "gather_block_table_cpu": batch.gather_block_table,
        "compute_slot_mapping_cpu": batch.compute_slot_mapping,
        "prepare_prefill_inputs_cpu": batch.prepare_prefill_inputs,
        "prepare_pos_seq_lens_cpu": batch.prepare_positions,
        "prepare_mrope_positions_cpu": batch.prepare_mrope_positions,
        "combine_sampled_and_draft_tokens_cpu": batch.insert_sampled_tokens,
        "get_prompt_logprobs_token_ids_cpu": batch.following_tokens,
        "post_update_cpu": batch.record_step,
        "gumbel_sample_cpu": sampling.gumbel_sample,
        "apply_logit_bias_cpu": sampling.apply_logit_bias,
        "mla_decode_kvcache_cpu": latent_attention.decode,
        "create_onednn_mm": linear.pack,
        "onednn_mm": linear.multiply,
        "create_onednn_scaled_mm": linear.pack_int8,
        "onednn_scaled_int8_quant": linear.quantize_int8,
        "onednn_scaled_mm": linear.multiply_int8,
    },
    RMSNorm: {"forward_native": small_steps.rms_norm},
    RotaryEmbedding: {"forward_native": small_steps.rotate},
    CPUSDPAMLAPrefillBackend: {"run_prefill_new_tokens": latent_attention.prefill},
    gdn_attention: {"cpu_gdn_attention_core": gated_delta.core},
    causal_conv1d: {"causal_conv1d_update_cpu": short_conv.update},
    CPUUnquantizedExperts: {
        "process_weights_after_loading": experts.check,
        "apply": experts.apply,
    },
    CpuCommunicator: {"all_gatherv": experts.all_gather, "reduce_scatterv": experts.reduce_scatter},
}


def install() -> None:
    """Call this before the model is built, which is when vLLM picks and registers its kernels."""
    for owner, functions in REPLACEMENTS.items():
        for name, function in functions.items():
            setattr(owner, name, function)
    _cpu_ops._supports_onednn = True
