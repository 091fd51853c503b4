from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from chiasm.models.native.qwen.architecture import LANGUAGE


def convert(
    weights: Iterable[tuple[str, Tensor]], config: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The language model's weights, under the names of vLLM's text-only Qwen models."""
    for name, tensor in weights:
        if config and _is_transposed(name, tensor, config):
            yield name.replace(LANGUAGE, "model"), tensor.transpose(1, 2)
        elif name.startswith((LANGUAGE, "lm_head")):
            yield name.replace(LANGUAGE, "model"), tensor


def _is_transposed(name: str, tensor: Tensor, config: Mapping[str, Any]) -> bool:
    """Whether an expert tensor must be transposed. vLLM takes Qwen3-VL's experts with their inputs
    first, as published; transformers saves them transposed, and only the shape tells which."""
    if config["model_type"] != "qwen3_vl_moe_text":
        return False
    width, inner = config["hidden_size"], config["moe_intermediate_size"]
    published = {"gate_up_proj": (width, 2 * inner), "down_proj": (inner, width)}
    shape = published.get(name.partition(".mlp.experts.")[2])
    if shape is None or tensor.shape[1:] == shape or tensor.shape[1:] != shape[::-1]:
        return False
    if width in (inner, 2 * inner):
        raise ValueError("these experts are square in part, so their orientation cannot be told")
    return True
