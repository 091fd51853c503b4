"""Our settings and the operator's, as vLLM's engine arguments."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from vllm import AsyncEngineArgs
from vllm.config import ECTransferConfig, KVTransferConfig, ReasoningConfig
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.network_utils import get_ip

from chiasm.decoder.cluster.nodes import num_local_ranks, spread_ranks
from chiasm.decoder.engine.cpu_arguments import adapt_to_cpu
from chiasm.decoder.engine.parser import parse_engine_args
from chiasm.decoder.engine.vllm_flags import note_unneeded, read_flags
from chiasm.decoder.plugin.connector import StagingConnector, StagingSettings
from chiasm.decoder.settings import SUGGESTED_FLAGS, DecoderSettings
from chiasm.decoder.staging.engine_link import SOCKET_NAME
from chiasm.decoder.staging.shared_memory import open_files_folder
from chiasm.models.adapters import Adapter
from chiasm.models.family import Family, NativeFamily
from chiasm.models.native.layers.runner import auto_dtype
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import engine_fraction

# vLLM sizes batches for the device only in this context: on an H100, four times its fallback.
AS_A_SERVER = UsageContext.OPENAI_API_SERVER
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has buffers for
# These make a model an embedder or a reranker, and belong to the whole of it.
HEAD_OVERRIDES = (
    *("architectures", "classifier_from_token", "is_original_qwen3_reranker"),
    *("is_matryoshka", "matryoshka_dimensions"),
)
USUAL_MAX_LORAS = 4  # adapters in one batch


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
    options: DecoderSettings,
    family: Family,
    of_model: Mapping[str, Any],
    adapters: Sequence[Adapter] = (),
) -> AsyncEngineArgs:
    """`of_model` has the arguments that name the engine's folder, which must have its notes."""
    args, given = parallel_args(options), _given_flags(options)
    for name, value in of_model.items():
        setattr(args, name, value)
    args.served_model_name = options.served_model_name or options.model
    args.dtype = engine_dtype(options)
    args.max_model_len = args.max_model_len or options.max_model_len
    if isinstance(family, NativeFamily):
        _override_language_model(args, family)
    elif misplaced := given & {"trust-remote-code", "tool-call-parser"}:
        raise StartupError(f"give --{min(misplaced)} to Chiasm itself, and not in --engine-args")
    model = args.create_model_config()
    if model.runner_type == "pooling" and options.role != "both":
        raise StartupError("a pooling model only reads prompts, so it has no use for prefillers")
    if model.runner_type == "pooling" and args.data_parallel_size > 1:
        raise StartupError("for a pooling model, run more decoders in place of data parallelism")
    spread_ranks(args, has_experts=model.is_moe)
    if model.is_mm_prefix_lm and args.long_prefill_token_threshold:
        raise StartupError(
            "--long-prefill-token-threshold cannot be used with this model: its images are read "
            "in one step, and would wait for ever"
        )
    if reasoning := family.chat.reasoning:  # for thinking budgets
        args.reasoning_config = ReasoningConfig(
            reasoning_start_str=reasoning.begin, reasoning_end_str=reasoning.end
        )
    if adapters:
        _make_room_for(adapters, args, given)
    args.enable_expert_parallel |= options.enable_expert_parallel
    _connect_to_staging(args, options)
    if options.role != "both":
        _connect_to_peers(args, options)
    if current_platform.is_cpu():
        adapt_to_cpu(args, options, model)
        return args
    # vLLM's default takes all that is free. But it does not count the embeddings that we load into
    # its cache, nor NIXL's buffers.
    args.gpu_memory_utilization = (
        args.gpu_memory_utilization or options.gpu_memory_utilization or engine_fraction(0)
    )
    if options.decoder_threads:
        note_unneeded("decoder-threads", "workers on a GPU do not compute on the CPU")
    return args


def engine_dtype(options: DecoderSettings) -> str:
    device = torch.device("cpu" if current_platform.is_cpu() else "cuda")
    return auto_dtype(device) if options.dtype == "auto" else options.dtype


def _override_language_model(args: AsyncEngineArgs, family: NativeFamily) -> None:
    """For a tuned family, --hf-overrides names the language model's settings at either level."""
    if args.hf_overrides and isinstance(args.hf_overrides, dict):
        overrides = args.hf_overrides | args.hf_overrides.pop("text_config", {})
        overrides.pop("text_config", None)
        of_head = {name: overrides.pop(name) for name in HEAD_OVERRIDES if name in overrides}
        is_flat = "text_config" not in (family.language.engine_config or {"text_config": {}})
        args.hf_overrides = (overrides if is_flat else {"text_config": overrides}) | of_head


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


def _connect_to_staging(args: AsyncEngineArgs, options: DecoderSettings) -> None:
    settings = StagingSettings(
        socket_path=str(Path(args.model, SOCKET_NAME)),
        files_folder=open_files_folder(),
        capacity=options.max_embedding_bytes // num_local_ranks(args),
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
