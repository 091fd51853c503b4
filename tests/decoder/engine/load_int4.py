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
from vllm.model_executor.model_loader import get_model_loader

from chiasm.decoder.plugin.cpu import refusals
from chiasm.decoder.settings import DecoderSettings
from chiasm.models.checkpoint.files import Checkpoint
from tests.support.engine_args import engine_args

checkpoint = Checkpoint(sys.argv[1])
with tempfile.TemporaryDirectory() as scratch, patch.object(refusals, "check_config"):
    folder = Path(scratch)
    options = DecoderSettings(max_model_len=256)
    config = engine_args(sys.argv[1], folder, options).create_engine_config()
    kernel = patch.object(
        compressed_tensors_moe_wna16,
        "select_wna16_moe_backend",
        return_value=(WNA16MoEBackend.TRITON, None),
    )
    with set_current_vllm_config(config), kernel:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
        loaded = model.load_weights(
            pair
            for shard in checkpoint.shards
            for pair in load_file(checkpoint.folder / shard).items()
        )
parameters = {name: parameter.data for name, parameter in model.named_parameters()}
torch.save({"parameters": parameters, "loaded": sorted(loaded)}, sys.argv[2])
