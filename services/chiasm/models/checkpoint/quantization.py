"""A checkpoint's quantisation settings."""

from typing import Any

from chiasm.models.checkpoint.files import Checkpoint

MODELOPT_CONFIG = "hf_quant_config.json"  # older releases of NVIDIA's ModelOpt write only this


def quantization_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The language model's quantisation settings, or {} if it is not quantised."""
    config = checkpoint.config
    own: dict[str, Any] | None = config.get("text_config", {}).get("quantization_config")
    return (
        own or config.get("quantization_config") or checkpoint.json(MODELOPT_CONFIG, optional=True)
    )
