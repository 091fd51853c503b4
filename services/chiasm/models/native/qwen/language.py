from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor


def convert(
    weights: Iterable[tuple[str, Tensor]], config: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """Qwen3-VL-MoE's weights, with its experts as they were published."""
    for name, tensor in weights:
        yield name, tensor.transpose(1, 2) if _is_transposed(name, tensor, config) else tensor


def _is_transposed(name: str, tensor: Tensor, config: Mapping[str, Any]) -> bool:
    """Whether an expert tensor must be transposed. vLLM takes Qwen3-VL's experts with their inputs
    first, as published; transformers saves them transposed, and only the shape tells which."""
    width, inner = config["hidden_size"], config["moe_intermediate_size"]
    published = {"gate_up_proj": (width, 2 * inner), "down_proj": (inner, width)}
    shape = published.get(name.partition(".mlp.experts.")[2])
    if shape is None or tensor.shape[1:] == shape or tensor.shape[1:] != shape[::-1]:
        return False
    if width in (inner, 2 * inner):
        raise ValueError("these experts are square in part, so their orientation cannot be told")
    return True
