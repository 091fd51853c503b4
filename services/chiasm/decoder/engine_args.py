"""Our settings and the operator's, as vLLM's engine arguments."""

import os
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import torch
from vllm import AsyncEngineArgs
from vllm.config import ECTransferConfig
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from chiasm.decoder.engine_link import SOCKET_NAME
from chiasm.decoder.settings import DecoderOptions
from chiasm.decoder.shared_memory import open_files_folder
from chiasm.decoder.vllm_connector import HandoverSettings, StagingConnector
from chiasm.errors import StartupError
from chiasm.machine import num_cores
from chiasm.models.family import Family
from chiasm.models.layers.runner import auto_dtype
from chiasm.settings import GIB, MIB
from chiasm.units import TensorSpec

# The hand-over of embeddings depends on these, and the fingerprint on the dtype.
RESERVED = (
    "model",
    "tokenizer",
    "revision",
    "dtype",
    "served_model_name",
    "limit_mm_per_prompt",
    "enable_mm_embeds",
    "language_model_only",
    "trust_remote_code",
    "skip_tokenizer_init",
    "ec_transfer_config",
)
# vLLM sizes batches for the device only in this context: on an H100, four times its fallback.
AS_A_SERVER = UsageContext.OPENAI_API_SERVER
CPU_MAX_MODEL_LEN = 32768
CPU_PREFILL_STEP = 128  # tokens of one prompt in a step, while other requests are running


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"--engine-args: {message}")


def parse_engine_args(text: str) -> AsyncEngineArgs:
    parser = AsyncEngineArgs.add_cli_args(_Parser())
    try:
        given = parser.parse_args(shlex.split(text))
    except ValueError as error:
        raise StartupError(f"--engine-args: {error}") from None
    untouched = parser.parse_args([])
    for name in RESERVED:
        if getattr(given, name) != getattr(untouched, name):
            flag = name.replace("_", "-")
            raise StartupError(f"--engine-args cannot set --{flag}; Chiasm sets it")
    return AsyncEngineArgs.from_cli_args(given)


def build_engine_args(options: DecoderOptions, family: Family, folder: Path) -> AsyncEngineArgs:
    args = parse_engine_args(options.engine_args)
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
    # Left open, the backend would be chosen by the first request, and structural tags need this.
    args.structured_outputs_config.backend = "xgrammar"
    args.max_model_len = options.max_model_len or args.max_model_len
    args.tensor_parallel_size = max(args.tensor_parallel_size, options.tensor_parallel_size)
    args.pipeline_parallel_size = max(args.pipeline_parallel_size, options.pipeline_parallel_size)
    args.enable_expert_parallel |= options.enable_expert_parallel
    _connect_to_staging(args, options, family, folder)
    if on_cpu:
        _adapt_to_cpu(args, options, family)
    elif args.gpu_memory_utilization == AsyncEngineArgs.gpu_memory_utilization:
        args.gpu_memory_utilization = options.gpu_memory_utilization or args.gpu_memory_utilization
    return args


def _connect_to_staging(
    args: AsyncEngineArgs, options: DecoderOptions, family: Family, folder: Path
) -> None:
    settings = HandoverSettings(
        socket_path=str(folder / SOCKET_NAME),
        files_folder=open_files_folder(),
        capacity=options.max_embedding_bytes // args.data_parallel_size,
        width=family.embedding_width,
        row_bytes=TensorSpec(1, family.embedding_width, args.dtype).num_bytes,
        scheduler_cls=args.scheduler_cls,
    )
    args.scheduler_cls = "chiasm.decoder.vllm_scheduler.build_scheduler"
    args.ec_transfer_config = ECTransferConfig(
        ec_connector=StagingConnector.__name__,
        ec_connector_module_path=StagingConnector.__module__,
        ec_role="ec_consumer",
        ec_connector_extra_config=asdict(settings),
    )


def _adapt_to_cpu(args: AsyncEngineArgs, options: DecoderOptions, family: Family) -> None:
    config = family.language.config
    if args.enable_expert_parallel:
        # The kernel ignores the expert map and reads past its weights: a crash or a wrong answer.
        raise StartupError("vLLM's CPU kernel for experts cannot take --enable-expert-parallel")
    args.enforce_eager = True
    # Even so the expert router would be compiled, which needs a C++ compiler and 15 seconds.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if args.worker_cls == "auto":
        args.worker_cls = "chiasm.decoder.vllm_worker.SeedKeepingWorker"
    if "kv_lora_rank" in config:
        # The compiled rotary op silently gives wrong results for latent attention.
        args.compilation_config.custom_ops = ["all", "-rotary_embedding"]
        # Without chunked prefill, which it also lacks here, buffers grow with the context.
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
    threads = options.decoder_threads or max(1, num_cores() // num_workers)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if num_workers == 1 and not args.distributed_executor_backend:  # saves a worker process
        args.distributed_executor_backend = "uni"
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def _cpu_kv_cache_bytes(args: AsyncEngineArgs, family: Family) -> int:
    """Room for two full contexts. vLLM's default takes most of the machine, which we share."""
    config = family.language.config
    if "kv_lora_rank" in config:
        values = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    else:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        values = 2 * (config.get("num_key_value_heads") or heads) * head_size
    tokens = args.max_model_len or config["max_position_embeddings"]
    context = tokens * config["num_hidden_layers"] * values * getattr(torch, args.dtype).itemsize
    return int(max(min(2 * context, 4 * GIB), context + 64 * MIB))
