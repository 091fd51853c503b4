"""The vLLM platform that runs the official wheel without a GPU. `entry_points` selects it."""

import os
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from chiasm.decoder.plugin.cpu import refusals


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """On x86, vLLM insists on Triton and on its compiled kernels. For a CPU that it does not
        know, it has a model runner that needs no Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        compiled: Any = torch.ops._C
        compiled.init_cpu_memory_env = lambda nodes: None  # no binding to a NUMA node
        # vLLM's layers look these up when they are built, and then run their own plain forms.
        compiled.gelu_new = compiled.gelu_fast = compiled.gelu_quick = None
        # vLLM picks some compiled kernels by these answers alone. Torch's own do not ask.
        torch.cpu._is_amx_tile_supported = lambda: False
        torch.cpu._is_avx512_bf16_supported = lambda: False

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Each worker calls this before it builds its model."""
        from chiasm.decoder.plugin.cpu.operators import install

        install()

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # only a compiler needs the wrapper

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_: Any
    ) -> str:
        name: str = super().get_attn_backend_cls(selected_backend, attn_selector_config)
        return name if attn_selector_config.use_mla else f"{__package__}.attention_backend.Backend"

    @classmethod
    def pack_kv_cache(cls, kv_cache: torch.Tensor, indices: torch.Tensor) -> None:
        """Blocks from a GPU's prefiller need no repacking: our cache has their layout."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        # Nothing is compiled. Even in eager mode the experts' router would be, which needs a C++
        # compiler and 15 seconds.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        # Our workers bind no memory, so data-parallel ranks need no NUMA node each. vLLM drops
        # that demand if this is set at all, and with 1 it would also insist on binding threads.
        os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)
        if model := vllm_config.model_config:
            refusals.check_config(vllm_config)
            if model.is_mm_prefix_lm:
                # A step that ended inside an image would hide the rest of it from its first tokens.
                vllm_config.scheduler_config.disable_chunked_mm_input = True
                # With steps shorter than an image, two such requests would then wait for ever.
                vllm_config.scheduler_config.long_prefill_token_threshold = 0

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Each worker calls this once its model is built."""
        refusals.check_layers(vllm_config.compilation_config.static_forward_context.values())
        super().update_block_size_for_backend(vllm_config)
