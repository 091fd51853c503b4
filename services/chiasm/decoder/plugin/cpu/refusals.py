"""What the CPU operators cannot compute. It stops the engine's start, and is named."""

from collections.abc import Iterable
from typing import Any

# The layers with a state of their own that have an operator here: Qwen's and LFM2's.
STATEFUL_LAYERS = {"QwenGatedDeltaNetAttention", "ShortConv"}


class Unsupported(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"Chiasm's CPU operators do not support {what}; it needs a GPU")


def check_config(config: Any) -> None:
    model = config.model_config
    if config.cache_config.cache_dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        raise Unsupported(f"--kv-cache-dtype {config.cache_config.cache_dtype}")
    if model.quantization and not _is_int8(getattr(model.hf_config, "quantization_config", {})):
        raise Unsupported(f"{model.quantization} quantisation, other than int8 (W8A8)")
    if model.is_encoder_decoder:
        raise Unsupported("encoder-decoder models")


def _is_int8(quantization: dict[str, Any]) -> bool:
    """Whether all weights and activations are 8-bit integers, in compressed-tensors' format."""
    schemes = [
        group.get(part) or {}
        for group in quantization.get("config_groups", {}).values()
        for part in ("weights", "input_activations")
    ]
    return {(scheme.get("type"), scheme.get("num_bits")) for scheme in schemes} == {("int", 8)}


def check_layers(layers: Iterable[Any]) -> None:
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    for layer in layers:
        kinds = [kind.__name__ for kind in type(layer).__mro__]
        if isinstance(layer, MambaBase) and STATEFUL_LAYERS.isdisjoint(kinds):
            raise Unsupported(f"layers of the kind {kinds[0]}")
