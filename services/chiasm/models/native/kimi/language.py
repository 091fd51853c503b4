from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from chiasm.models.native.kimi.architecture import LANGUAGE, published_name


def convert(
    weights: Iterable[tuple[str, Tensor]], config: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """The language model's weights under their published names, which are all that vLLM knows."""
    return ((published_name(n), tensor) for n, tensor in weights if n.startswith(LANGUAGE))
