"""vLLM calls `register` in each of its processes, through the vllm.general_plugins entry point."""

import os

from chiasm.allocator import trim_when_idle

ARCHITECTURE = "ChiasmLanguageModel"
# Any vLLM in this environment loads the plugin. This variable marks a decoder's own.
OUR_ENGINE = "CHIASM_OWNS_ENGINE"


def register() -> None:
    from vllm import ModelRegistry

    if OUR_ENGINE in os.environ:
        trim_when_idle()
    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        # By name: importing the class here would initialise CUDA before vLLM forks.
        ModelRegistry.register_model(ARCHITECTURE, f"chiasm.decoder.vllm_model:{ARCHITECTURE}")
