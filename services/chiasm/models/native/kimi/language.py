from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from chiasm.models.native.kimi.architecture import LANGUAGE, published_name


def convert(
    weights: Iterable[tuple[str, Tensor]], config: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The language model's weights, under DeepSeek-V3's names."""
    for name, tensor in weights:
        if name.startswith(LANGUAGE):
            yield published_name(name).removeprefix(LANGUAGE), tensor
