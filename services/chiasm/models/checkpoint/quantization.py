"""A checkpoint's quantisation settings, and the same under the engine's names for its layers."""

import re
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint

MODELOPT_CONFIG = "hf_quant_config.json"  # older releases of NVIDIA's ModelOpt write only this
_DOT = r"(\\?\.)"  # as it is, or escaped in a regular expression
# The engine's language model is the root, so its layers are "model.layers.0..." and "lm_head".
# The first rule that matches applies. vLLM's own multimodal classes say "language_model.model.".
_RENAMES = [
    (re.compile(rf"\bmodel{_DOT}(?:language|text)_model\b"), "model"),
    (re.compile(rf"\blanguage_model{_DOT}(?=model\b|lm_head)"), ""),
    (re.compile(r"\blanguage_model\b"), "model"),
]


def quantization_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The language model's quantisation settings, or {} if it is not quantised."""
    config = checkpoint.config
    own: dict[str, Any] | None = config.get("text_config", {}).get("quantization_config")
    return (
        own or config.get("quantization_config") or checkpoint.json(MODELOPT_CONFIG, optional=True)
    )


def with_engine_names(settings: Any) -> Any:
    """Renames the layers in quantisation settings. Each method lists layers under its own keys, as
    names, wildcards, regular expressions or the keys of tables, so every string is renamed."""
    if isinstance(settings, dict):
        return {with_engine_names(key): with_engine_names(item) for key, item in settings.items()}
    if isinstance(settings, list):
        return list(map(with_engine_names, settings))
    if isinstance(settings, str):
        for pattern, replacement in _RENAMES:
            if pattern.search(settings):
                return pattern.sub(replacement, settings)
    return settings
