"""vLLM calls `platform` and `register` in each of its processes, through entry points."""

import os

from chiasm.decoder.settings import OUR_ENGINE
from chiasm.runtime.host.allocator import trim_when_idle
from chiasm.runtime.settings import CPU_OPERATORS

# The architectures for which a decoder's engine takes a class in `classes`.
CLASSES = {
    "ChiasmAria": "aria:Aria",
    "Idefics3ForConditionalGeneration": "smolvlm:Idefics3",
    "SmolVLMForConditionalGeneration": "smolvlm:SmolVlm",
    "KimiVLForConditionalGeneration": "kimi:KimiVl",
    "KimiK25ForConditionalGeneration": "kimi:KimiK25",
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
    if OUR_ENGINE not in os.environ:
        return
    from vllm.platforms import current_platform

    from chiasm.decoder.plugin.reports import let_reports_through

    let_reports_through()
    # A CPU's engine holds its activations in malloc's heap. A GPU's has nothing to give back,
    # and one arena and a collecting thread could only disturb NCCL and graph capture.
    if current_platform.is_cpu():
        trim_when_idle()
    install_model_hooks()


def install_model_hooks() -> None:
    from vllm import ModelRegistry

    from chiasm.decoder.plugin import loader, spans
    from chiasm.models.split.config import inspect_classes_here

    inspect_classes_here()
    loader.install()
    spans.install()
    for architecture, name in CLASSES.items():
        ModelRegistry.models.pop(architecture, None)  # or vLLM would warn of the change
        ModelRegistry.register_model(architecture, f"chiasm.decoder.plugin.classes.{name}")
