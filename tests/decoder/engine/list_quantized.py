"""Prints the layers that vLLM would quantise in each checkpoint: list_quantized.py MODEL...

This CPU has no kernels for most methods, so each layer is built plain once vLLM has chosen.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.utils import initialize_model

from chiasm.decoder.plugin.cpu import refusals
from chiasm.decoder.settings import DecoderSettings
from tests.support.engine_args import engine_args


def quantized_layers(model, folder):
    options = DecoderSettings(max_model_len=256, dtype="bfloat16")
    config = engine_args(model, folder, options).create_engine_config()
    choose, chosen = config.quant_config.get_quant_method, []

    def note_choice(layer, prefix):
        if not isinstance(layer, LinearBase):
            return None
        if not isinstance(choose(layer, prefix), UnquantizedLinearMethod):
            chosen.append(prefix)
        return UnquantizedLinearMethod()

    with (
        set_current_vllm_config(config),
        patch.object(config.quant_config, "get_quant_method", note_choice),
    ):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        initialize_model(config)
    return sorted(chosen)


with tempfile.TemporaryDirectory() as scratch, patch.object(refusals, "check_config"):
    found = [quantized_layers(m, Path(tempfile.mkdtemp(dir=scratch))) for m in sys.argv[1:]]
print(json.dumps(found))
