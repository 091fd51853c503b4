"""The engine's arguments on a CPU, which it shares with the other services."""

import math
import os
from typing import Any

from vllm import AsyncEngineArgs

from chiasm.decoder.cluster.nodes import num_local_ranks
from chiasm.decoder.engine.device import vllm_is_built_for_cpu
from chiasm.decoder.engine.vllm_flags import note_unneeded
from chiasm.decoder.settings import DecoderSettings
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.cores import cores_are_shared, use_threads
from chiasm.runtime.host.machine import num_cores
from chiasm.runtime.settings import GIB, MIB

CPU_MAX_MODEL_LEN = 32768
CPU_LONGEST_UNCAPPED = 131072  # beyond it, a whole context would take tens of gigabytes
CPU_STATES = 32
CPU_PREFILL_STEP = 64  # tokens of one prompt in a step, while other requests are running


def adapt_to_cpu(args: AsyncEngineArgs, options: DecoderSettings, model: Any) -> None:
    """`model` is a ModelConfig."""
    if vllm_is_built_for_cpu():
        _adapt_to_cpu_build(args, model)
    if options.gpu_memory_utilization:
        note_unneeded("gpu-memory-utilization", "on a CPU, --kv-cache-memory-bytes sizes the cache")
    if model.max_model_len > CPU_LONGEST_UNCAPPED:
        args.max_model_len = args.max_model_len or CPU_MAX_MODEL_LEN
    args.enforce_eager = True
    if args.worker_cls == "auto" and cores_are_shared():
        args.worker_cls = "chiasm.decoder.plugin.cpu.worker.CoreSharingWorker"
    if model.use_mla:
        # CPU_MLA has no chunked prefill, so its buffers grow with the context.
        args.max_model_len = args.max_model_len or min(CPU_MAX_MODEL_LEN, model.max_model_len)
        # A prompt's images must then fit together, and vLLM leaves room for only one chunk's.
        context = model.max_model_len if args.max_model_len == -1 else args.max_model_len
        args.encoder_cache_size = args.encoder_cache_size or context
    else:
        # With the default, a short repeated prompt reuses nothing.
        args.block_size = args.block_size or 32
        if model.runner_type == "generate":  # other models have no streams to keep moving
            step = args.long_prefill_token_threshold or CPU_PREFILL_STEP
            args.long_prefill_token_threshold = step
    if args.kv_cache_memory_bytes is None:
        args.kv_cache_memory_bytes = _cpu_kv_cache_bytes(args, model)
    # The engine's processes inherit these variables.
    num_workers = args.tensor_parallel_size * args.pipeline_parallel_size
    threads = options.decoder_threads or max(1, num_cores() // num_workers // num_local_ranks(args))
    use_threads(threads)
    if num_workers == 1 and not args.distributed_executor_backend:  # saves a worker process
        args.distributed_executor_backend = "uni"
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def _adapt_to_cpu_build(args: AsyncEngineArgs, model: Any) -> None:
    """Avoids what vLLM's own CPU kernels get wrong, or die of at the first request."""
    if args.enable_expert_parallel or args.data_parallel_size > 1:
        raise StartupError("vLLM's CPU build has neither expert nor data parallelism")
    if _num_linear_layers(model) and args.dtype != "bfloat16":
        raise StartupError("with vLLM's CPU build, this model needs --dtype bfloat16")
    if model.use_mla:
        args.compilation_config.custom_ops = ["all", "-rotary_embedding"]  # wrong for this layout
        if args.dtype != "bfloat16":  # the only dtype of the AMX kernel that vLLM would pick
            args.attention_backend = args.attention_backend or "CPU_MLA"


def _cpu_kv_cache_bytes(args: AsyncEngineArgs, model: Any) -> int:
    """Room for two full contexts. vLLM's default takes most of the machine, which we share."""
    values = model.get_head_size() * (1 if model.use_mla else 2 * model.get_total_num_kv_heads())
    tokens = args.max_model_len or model.max_model_len
    if tokens == -1:  # vLLM then fits the context to the cache
        tokens = min(model.max_model_len, CPU_LONGEST_UNCAPPED)
    num_layers = model.get_total_num_hidden_layers() - _num_linear_layers(model)
    context = tokens * num_layers * values * model.dtype.itemsize
    return int(max(min(2 * context, 4 * GIB), context + 64 * MIB)) + _cpu_state_bytes(model)


def _cpu_state_bytes(model: Any) -> int:
    """Memory for linear attention's states: of running sequences, and for prefix hits."""
    sizes = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    values = math.prod(getattr(model.hf_text_config, name, 0) for name in sizes)
    return int(CPU_STATES * _num_linear_layers(model) * values * 4)


def _num_linear_layers(model: Any) -> int:
    return list(getattr(model.hf_text_config, "layer_types", None) or ()).count("linear_attention")
