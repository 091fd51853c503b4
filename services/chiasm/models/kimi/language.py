from collections.abc import Iterable, Iterator

from torch import Tensor

from chiasm.models.kimi.architecture import LANGUAGE


def convert(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The language model's weights, under DeepSeek-V3's names."""
    for name, tensor in weights:
        if name.startswith(LANGUAGE):
            yield name.removeprefix(LANGUAGE), tensor
