"""vLLM calls `register` in each of its processes, through the vllm.general_plugins entry point."""

import os

from chiasm.allocator import trim_when_idle

ARCHITECTURE = "ChiasmLanguageModel"
GRID_ARCHITECTURE = "ChiasmGridModel"
HYBRID_ARCHITECTURE = "ChiasmHybridModel"
MODULES = {
    ARCHITECTURE: "chiasm.decoder.vllm_model",
    GRID_ARCHITECTURE: "chiasm.decoder.vllm_grid_model",
    HYBRID_ARCHITECTURE: "chiasm.decoder.vllm_grid_model",
}
# Any vLLM in this environment loads the plugin. This variable marks a decoder's own.
OUR_ENGINE = "CHIASM_OWNS_ENGINE"


def register() -> None:
    from vllm import ModelRegistry

    if OUR_ENGINE in os.environ:
        from vllm.platforms import current_platform

        from chiasm.decoder.reports import let_reports_through

        let_reports_through()
        # A CPU's engine holds its activations in malloc's heap. A GPU's has nothing to give back,
        # and one arena and a collecting thread could only disturb NCCL and graph capture.
        if current_platform.is_cpu():
            trim_when_idle()
    for name in MODULES.keys() - ModelRegistry.get_supported_archs():
        # By name: importing the class here would initialise CUDA before vLLM forks.
        ModelRegistry.register_model(name, f"{MODULES[name]}:{name}")
