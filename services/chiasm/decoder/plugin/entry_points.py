"""vLLM calls `platform` and `register` in each of its processes, through entry points."""

import os

from chiasm.decoder.settings import CPU_OPERATORS, OUR_ENGINE
from chiasm.runtime.host.allocator import trim_when_idle

ARCHITECTURE = "ChiasmLanguageModel"
GRID_ARCHITECTURE = "ChiasmGridModel"
HYBRID_ARCHITECTURE = "ChiasmHybridModel"
MODULES = {
    ARCHITECTURE: "chiasm.decoder.plugin.model",
    GRID_ARCHITECTURE: "chiasm.decoder.plugin.grid_model",
    HYBRID_ARCHITECTURE: "chiasm.decoder.plugin.grid_model",
}


def platform() -> str | None:
    """Our CPU operators, if they are asked for and this vLLM is not built for another device."""
    if os.environ.get(CPU_OPERATORS) != "1":
        return None
    from vllm.platforms import builtin_platform_plugins

    if any(detect() for name, detect in builtin_platform_plugins.items() if name != "cuda"):
        return None
    # vLLM takes the runner that our operators serve only if Triton finds no GPU. To vLLM an empty
    # value means that one will come later.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return "chiasm.decoder.plugin.cpu.platform.TorchCpuPlatform"


def register() -> None:
    from vllm import ModelRegistry

    if OUR_ENGINE in os.environ:
        from vllm.platforms import current_platform

        from chiasm.decoder.plugin.reports import let_reports_through

        let_reports_through()
        # A CPU's engine holds its activations in malloc's heap. A GPU's has nothing to give back,
        # and one arena and a collecting thread could only disturb NCCL and graph capture.
        if current_platform.is_cpu():
            trim_when_idle()
    for name in MODULES.keys() - ModelRegistry.get_supported_archs():
        # By name: importing the class here would initialise CUDA before vLLM forks.
        ModelRegistry.register_model(name, f"{MODULES[name]}:{name}")
