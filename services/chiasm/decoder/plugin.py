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
        trim_when_idle()
    for name in MODULES.keys() - ModelRegistry.get_supported_archs():
        # By name: importing the class here would initialise CUDA before vLLM forks.
        ModelRegistry.register_model(name, f"{MODULES[name]}:{name}")
