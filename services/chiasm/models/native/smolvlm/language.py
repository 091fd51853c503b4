from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from chiasm.models.native.smolvlm.architecture import TEXT_MODEL


def convert(
    weights: Iterable[tuple[str, Tensor]], config: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The language model's weights, under Llama's names."""
    for name, tensor in weights:
        if name.startswith((TEXT_MODEL, "lm_head")):
            yield name.replace(TEXT_MODEL, "model"), tensor
