"""On PYTHONPATH, this lets vLLM run as on a GPU: its model runner, with async scheduling.

Triton's interpreter runs the runner's kernels. vLLM is changed as its modules load, since they
decide at import time whether Triton can be used.
"""

import functools
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from unittest.mock import patch


def allow_triton(module):
    module.HAS_TRITON = True


def forbid_triton(module):
    module.HAS_TRITON = False


def keep_scheduling_async(module):
    adapt_to_cpu = module.CpuPlatform.check_and_update_config

    def adapt(config):
        adapt_to_cpu(config)
        config.scheduler_config.async_scheduling = True

    module.CpuPlatform.check_and_update_config = staticmethod(adapt)


def speculate_with_tritons_kernels(module):
    """Our linear attention takes no drafts, so steps that have some run the GPU's kernels. The
    interpreter fails on the GPU's kernel for prompts."""
    ours = module.core

    @functools.wraps(ours)
    def core(mixed_qkv, b, a, core_attn_out, layer_name):
        context = module.get_forward_context()
        layer = context.no_compile_layers[module._resolve_layer_name(layer_name)]
        if context.attn_metadata and context.attn_metadata[layer.prefix].num_spec_decodes:
            layer._forward_core(mixed_qkv, b, a, core_attn_out)
        else:
            ours(mixed_qkv, b, a, core_attn_out, layer_name)

    module.core = core


def look_up_late(module):
    """The interpreter swaps Triton's functions as a kernel starts, and would miss these aliases."""
    for name in ("exp", "exp2", "log", "log2"):
        setattr(module, name, lambda x, name=name: getattr(module.tl, name)(x))


# It would swap its kernels for compiled ones, which this wheel lacks.
GPU_CONVOLUTION = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
CHANGES = {
    "vllm.third_party.flash_linear_attention.ops.op": look_up_late,
    "chiasm.decoder.plugin.cpu.gated_delta": speculate_with_tritons_kernels,
    "vllm.triton_utils.importing": allow_triton,
    "vllm.v1.sample.ops.topk_topp_sampler": forbid_triton,  # the interpreter fails on its kernel
    "vllm.platforms.cpu": keep_scheduling_async,
}


class ChangingLoader(SourceFileLoader):
    def exec_module(self, module):
        if self.name == GPU_CONVOLUTION:
            from vllm.platforms import current_platform

            with patch.object(current_platform, "is_cpu", return_value=False):
                super().exec_module(module)
        else:
            super().exec_module(module)
            CHANGES[self.name](module)

    @classmethod
    def find_spec(cls, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in (*CHANGES, GPU_CONVOLUTION) else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec


sys.meta_path.insert(0, ChangingLoader)
