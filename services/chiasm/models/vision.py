"""What running a tower needs to know. Towers import nothing but torch and files like this one,
so that they can be benchmarked on a bare GPU machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from chiasm.models.shapes import Shapes

TowerConfig = TypeVar("TowerConfig")


@dataclass(frozen=True)
class Vision(Generic[TowerConfig]):
    """The tower and the projector."""

    package: str  # its `tower` module needs torch, and is imported on demand
    config: TowerConfig  # for that module; its `identity` spells out every setting
    tensors: Shapes
    patch_size: int
    head_size: int
    mean: Sequence[float]
    std: Sequence[float]
    # Maps a name from an older revision of the checkpoint to the one in `tensors`.
    current_name: Callable[[str], str] = str
    # Values in an embedding's row, if the tower gives more than the language model's width.
    embedding_width: int | None = None
