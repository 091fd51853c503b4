"""Whether a decoder's engine takes a GPU or the CPU. This is settled before torch is imported."""

from typing import Literal

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host import nvidia
from chiasm.runtime.host.machine import installed_version


def vllm_is_built_for_cpu() -> bool:
    """Such a build has kernels of its own. The official wheel has none for a CPU."""
    return "cpu" in installed_version("vllm")


def can_fork_engine(wanted: str) -> bool:
    """CUDA fails in a fork if any import has touched it, and vLLM's CPU build preloads an
    allocator into its engine."""
    return engine_device(wanted) == "cpu" and not vllm_is_built_for_cpu()


def engine_device(wanted: str) -> Literal["cuda", "cpu"]:
    """Resolves --decoder-device. The answer is cuda wherever a GPU is meant, working or not."""
    if vllm_is_built_for_cpu():
        if wanted == "cuda":
            raise StartupError("--decoder-device cuda cannot be used with a CPU build of vLLM")
        return "cpu"
    if wanted == "cuda" or (wanted == "auto" and nvidia.why_a_gpu_is_meant()):
        nvidia.require_driver()
        return "cuda"
    return "cpu"
