"""What running a tower needs to know. Towers import nothing but torch and files like this one,
so that they can be benchmarked on a bare GPU machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from chiasm.models.checkpoint.shapes import Shapes

TowerConfig = TypeVar("TowerConfig")


def _unchanged(name: str) -> str:
    return name


@dataclass(frozen=True)
class Vision(Generic[TowerConfig]):
    """The tower and the projector."""

    package: str  # the family's package, whose `tower` module (and torch) loads on demand
    config: TowerConfig  # passed to that module's Tower; a dataclass of every setting
    tensors: Shapes
    patch_size: int
    head_size: int
    mean: Sequence[float]
    std: Sequence[float]
    # Maps a name from an older revision of the checkpoint to the one in `tensors`.
    current_name: Callable[[str], str] = _unchanged
    # Values in an embedding's row, if the tower gives more than the language model's width.
    embedding_width: int | None = None
