"""vLLM calls `register` in each of its processes, through the vllm.general_plugins entry point."""

ARCHITECTURE = "ChiasmLanguageModel"


def register() -> None:
    from vllm import ModelRegistry

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        # By name: importing the class here would initialise CUDA before vLLM forks.
        ModelRegistry.register_model(ARCHITECTURE, f"chiasm.decoder.vllm_model:{ARCHITECTURE}")
