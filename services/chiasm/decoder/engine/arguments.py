"""Our settings and the operator's, as vLLM's engine arguments."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from vllm import AsyncEngineArgs
from vllm.config import ECTransferConfig, KVTransferConfig, ReasoningConfig
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.network_utils import get_ip

from chiasm.decoder.cluster.nodes import num_local_ranks, spread_ranks
from chiasm.decoder.engine.device import vllm_is_built_for_cpu
from chiasm.decoder.engine.parser import parse_engine_args
from chiasm.decoder.engine.vllm_flags import note_unneeded, read_flags
from chiasm.decoder.plugin.connector import StagingConnector, StagingSettings
from chiasm.decoder.settings import SUGGESTED_FLAGS, DecoderSettings
from chiasm.decoder.staging.engine_link import SOCKET_NAME
from chiasm.decoder.staging.shared_memory import open_files_folder
from chiasm.models.adapters import Adapter
from chiasm.models.family import Family
from chiasm.models.native.layers.runner import auto_dtype
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.cores import cores_are_shared
from chiasm.runtime.host.machine import num_cores
from chiasm.runtime.settings import GIB, MIB, engine_fraction
from chiasm.wire.types import TensorSpec

# vLLM sizes batches for the device only in this context: on an H100, four times its fallback.
AS_A_SERVER = UsageContext.OPENAI_API_SERVER
CPU_MAX_MODEL_LEN = 32768
CPU_LONGEST_UNCAPPED = 131072  # beyond it, a whole context would take tens of gigabytes
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has buffers for
USUAL_MAX_LORAS = 4  # adapters in one batch
CPU_STATES = 32
CPU_PREFILL_STEP = 64  # tokens of one prompt in a step, while other requests are running


def parallel_args(options: DecoderSettings) -> AsyncEngineArgs:
    """The operator's arguments, with our sizes where they name none: the chart always sets ours."""
    suggested = tuple(os.environ.get(SUGGESTED_FLAGS, "").split())
    args, given = parse_engine_args(options.engine_args, suggested), _given_flags(options)
    for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
        if name.replace("_", "-") not in given:
            setattr(args, name, max(getattr(args, name), getattr(options, name)))
    return args


def _given_flags(options: DecoderSettings) -> set[str]:
    return {flag.name for flag in read_flags(shlex.split(options.engine_args), {})[0]}


def build_engine_args(
    options: DecoderSettings, family: Family, folder: Path, adapters: Sequence[Adapter] = ()
) -> AsyncEngineArgs:
    args = parallel_args(options)
    on_cpu = current_platform.is_cpu()
    args.model = str(folder)
    args.served_model_name = options.served_model_name or options.model
    args.dtype = options.dtype
    if options.dtype == "auto":
        args.dtype = auto_dtype(torch.device("cpu" if on_cpu else "cuda"))
    args.limit_mm_per_prompt = {"image": 0}
    args.enable_mm_embeds = True
    args.mm_processor_cache_gb = 0
    args.use_tqdm_on_load = False
    args.max_model_len = args.max_model_len or options.max_model_len
    spread_ranks(args, has_experts=bool(family.language.num_experts))
    if isinstance(args.hf_overrides, dict):  # the engine's model is the text model itself
        args.hf_overrides |= args.hf_overrides.pop("text_config", {})
    if family.language.num_linear_layers and args.mamba_ssm_cache_dtype == "auto":
        args.mamba_ssm_cache_dtype = family.language.config.get("mamba_ssm_dtype", "auto")
    if reasoning := family.chat.reasoning:  # for thinking budgets
        args.reasoning_config = ReasoningConfig(
            reasoning_start_str=reasoning.begin, reasoning_end_str=reasoning.end
        )
    if adapters:
        _make_room_for(adapters, args, _given_flags(options))
    args.enable_expert_parallel |= options.enable_expert_parallel
    _connect_to_staging(args, options, family, folder)
    if options.role != "both":
        _connect_to_peers(args, options)
    if on_cpu:
        _adapt_to_cpu(args, options, family)
        return args
    # vLLM's default takes all that is free. But it does not count the embeddings that we load into
    # its cache, nor NIXL's buffers.
    args.gpu_memory_utilization = (
        args.gpu_memory_utilization or options.gpu_memory_utilization or engine_fraction(0)
    )
    if options.decoder_threads:
        note_unneeded("decoder-threads", "workers on a GPU do not compute on the CPU")
    return args


def _make_room_for(adapters: Sequence[Adapter], args: AsyncEngineArgs, given: set[str]) -> None:
    if "no-enable-lora" in given:
        raise StartupError("--lora-modules cannot be combined with --no-enable-lora")
    args.enable_lora = True
    if "max-lora-rank" not in given:
        rank = max(adapter.rank for adapter in adapters)
        args.max_lora_rank = next((size for size in LORA_RANKS if size >= rank), LORA_RANKS[-1])
    if "max-loras" not in given:
        args.max_loras = min(len(adapters), USUAL_MAX_LORAS)
    args.max_cpu_loras = max(args.max_cpu_loras or len(adapters), args.max_loras)


def _connect_to_staging(
    args: AsyncEngineArgs, options: DecoderSettings, family: Family, folder: Path
) -> None:
    settings = StagingSettings(
        socket_path=str(folder / SOCKET_NAME),
        files_folder=open_files_folder(),
        capacity=options.max_embedding_bytes // num_local_ranks(args),
        width=family.embedding_width,
        row_bytes=TensorSpec(1, family.embedding_width, args.dtype).num_bytes,
        scheduler_cls=args.scheduler_cls,
    )
    args.scheduler_cls = "chiasm.decoder.plugin.scheduler.build_scheduler"
    args.ec_transfer_config = ECTransferConfig(
        ec_connector=StagingConnector.__name__,
        ec_connector_module_path=StagingConnector.__module__,
        ec_role="ec_consumer",
        ec_connector_extra_config=asdict(settings),
    )


def _connect_to_peers(args: AsyncEngineArgs, options: DecoderSettings) -> None:
    if not find_spec("nixl"):
        raise StartupError(f"--role {options.role} needs NIXL; install Chiasm with the nixl extra")
    if args.kv_transfer_config:
        raise StartupError(f"--role {options.role} cannot be combined with --kv-transfer-config")
    args.kv_transfer_config = KVTransferConfig(
        kv_connector="NixlConnector",
        kv_connector_module_path="chiasm.decoder.plugin.nixl",
        kv_role="kv_producer" if options.role == "prefill" else "kv_consumer",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={
            "host": get_ip() if options.host in ("0.0.0.0", "::") else options.host,
            "port": options.transfer_port,
            "kv_lease_duration": round(2 * options.transfer_timeout),
        },
    )


def _adapt_to_cpu(args: AsyncEngineArgs, options: DecoderSettings, family: Family) -> None:
    config = family.language.config
    if vllm_is_built_for_cpu():
        _adapt_to_cpu_build(args, family)
    if options.gpu_memory_utilization:
        note_unneeded("gpu-memory-utilization", "on a CPU, --kv-cache-memory-bytes sizes the cache")
    if config["max_position_embeddings"] > CPU_LONGEST_UNCAPPED:
        args.max_model_len = args.max_model_len or CPU_MAX_MODEL_LEN
    args.enforce_eager = True
    if args.worker_cls == "auto" and cores_are_shared():
        args.worker_cls = "chiasm.decoder.plugin.cpu.worker.CoreSharingWorker"
    if "kv_lora_rank" in config:
        # CPU_MLA has no chunked prefill, so its buffers grow with the context.
        args.max_model_len = args.max_model_len or min(
            CPU_MAX_MODEL_LEN, config["max_position_embeddings"]
        )
    else:
        # With the default, a short repeated prompt reuses nothing.
        args.block_size = args.block_size or 32
        args.long_prefill_token_threshold = args.long_prefill_token_threshold or CPU_PREFILL_STEP
    if args.kv_cache_memory_bytes is None:
        args.kv_cache_memory_bytes = _cpu_kv_cache_bytes(args, family)
    # The engine's processes start later and inherit these variables.
    num_workers = args.tensor_parallel_size * args.pipeline_parallel_size
    threads = options.decoder_threads or max(1, num_cores() // num_workers // num_local_ranks(args))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if num_workers == 1 and not args.distributed_executor_backend:  # saves a worker process
        args.distributed_executor_backend = "uni"
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def _adapt_to_cpu_build(args: AsyncEngineArgs, family: Family) -> None:
    """Avoids what vLLM's own CPU kernels get wrong, or die of at the first request."""
    if args.enable_expert_parallel or args.data_parallel_size > 1:
        raise StartupError("vLLM's CPU build has neither expert nor data parallelism")
    if family.language.num_linear_layers and args.dtype != "bfloat16":
        raise StartupError("with vLLM's CPU build, this model needs --dtype bfloat16")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # or the experts' router needs a C++ compiler
    if "kv_lora_rank" in family.language.config:
        args.compilation_config.custom_ops = ["all", "-rotary_embedding"]  # wrong for this layout
        if args.dtype != "bfloat16":  # the only dtype of the AMX kernel that vLLM would pick
            args.attention_backend = args.attention_backend or "CPU_MLA"


def _cpu_kv_cache_bytes(args: AsyncEngineArgs, family: Family) -> int:
    """Room for two full contexts. vLLM's default takes most of the machine, which we share."""
    config = family.language.config
    if "kv_lora_rank" in config:
        values = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    else:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        values = 2 * (config.get("num_key_value_heads") or heads) * head_size
    tokens = args.max_model_len
    if tokens is None:
        tokens = config["max_position_embeddings"]
    elif tokens == -1:  # vLLM then fits the context to the cache
        tokens = min(config["max_position_embeddings"], CPU_LONGEST_UNCAPPED)
    num_layers = config["num_hidden_layers"] - family.language.num_linear_layers
    context = tokens * num_layers * values * getattr(torch, args.dtype).itemsize
    return int(max(min(2 * context, 4 * GIB), context + 64 * MIB)) + _cpu_state_bytes(family)


def _cpu_state_bytes(family: Family) -> int:
    """Memory for linear attention's states: of running sequences, and for prefix hits."""
    config, num_layers = family.language.config, family.language.num_linear_layers
    if not num_layers:
        return 0
    head = config["linear_key_head_dim"] * config["linear_value_head_dim"]
    return int(CPU_STATES * num_layers * config["linear_num_value_heads"] * head * 4)
