"""Loads an int4 checkpoint into vLLM's parameters, and saves them: load_int4.py MODEL OUTPUT

No int4 MoE kernel runs on a CPU, so vLLM is told that it has its Triton one. Nothing is
computed with it.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.model_loader.utils import initialize_model

from chiasm.decoder.engine.arguments import build_engine_args
from chiasm.decoder.engine.folder import write_engine_folder
from chiasm.decoder.plugin.cpu import refusals
from chiasm.decoder.settings import DecoderSettings
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.registry import load_family

checkpoint = Checkpoint(sys.argv[1])
family = load_family(checkpoint)
with tempfile.TemporaryDirectory() as scratch, patch.object(refusals, "check_config"):
    folder = Path(scratch)
    write_engine_folder(folder, checkpoint, family)
    options = DecoderSettings(max_model_len=256)
    config = build_engine_args(options, family, folder).create_engine_config()
    kernel = patch.object(
        compressed_tensors_moe_wna16,
        "select_wna16_moe_backend",
        return_value=(WNA16MoEBackend.TRITON, None),
    )
    with set_current_vllm_config(config), kernel:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        loaded = model.load_weights(
            pair for shard in checkpoint.shards for pair in load_file(folder / shard).items()
        )
parameters = {name: parameter.data for name, parameter in model.named_parameters()}
torch.save({"parameters": parameters, "loaded": sorted(loaded)}, sys.argv[2])
