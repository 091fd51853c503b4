"""The values that pass between the services."""

from dataclasses import dataclass, field
from typing import NamedTuple

DTYPE_BYTES: dict[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


PATCHES_PER_ROW = 4  # in most towers; it weighs the work on a unit whose patches are not known


class Run(NamedTuple):
    """Equal tokens in a row."""

    token_id: int
    num_tokens: int
    takes_rows: bool  # the embedding's next rows replace them


class Splice(NamedTuple):
    """How vLLM's processor writes a unit into a prompt. common.proto explains the fields."""

    runs: tuple[Run, ...]
    start: int
    length: int
    modality: str
    width: int
    fields: str

    @property
    def num_tokens(self) -> int:
        return sum(run.num_tokens for run in self.runs)

    @property
    def num_rows(self) -> int:
        return sum(run.num_tokens for run in self.runs if run.takes_rows)


@dataclass(frozen=True)
class UnitShape:
    """The smallest piece of media that a tower encodes on its own.

    Its pixels are uint8, [frames, height, width, 3]. It holds real patches only, so a family
    whose reference masks padding needs no mask here: the shape is the mask.
    """

    frames: int
    height: int
    width: int
    num_rows: int  # of its embedding; also its placeholders in the prompt
    samples: int = 0  # a sound's, in float32; it has no pixels
    recipe: str = ""  # if vLLM's processor takes the unit whole: its kind and options, as JSON
    splice: Splice | None = None  # what that processor makes of it, which only an encoder knows

    @property
    def num_bytes(self) -> int:
        return self.frames * self.height * self.width * 3 + self.samples * 4

    def num_patches(self, patch_size: int) -> int:
        if self.recipe:
            return self.num_rows * PATCHES_PER_ROW
        return self.frames * (self.height // patch_size) * (self.width // patch_size)


class Grid(NamedTuple):
    """A unit's embedding rows as cells of its picture, in reading order."""

    rows: int
    columns: int


@dataclass(frozen=True)
class Layout:
    """How one image or clip stands in a prompt: texts[0], units[0], texts[1], ... texts[n]."""

    texts: tuple[str, ...]
    units: tuple[UnitShape, ...]
    units_per_page: tuple[int, ...] = field(
        default=(), compare=False
    )  # known to preprocessors only
    file_text: str = ""  # a text file's content, which is a client's. Such a file has no units.

    def __post_init__(self) -> None:
        assert len(self.texts) == len(self.units) + 1

    @property
    def num_rows(self) -> int:
        return sum(unit.num_rows for unit in self.units)


@dataclass(frozen=True)
class TensorSpec:
    num_rows: int
    width: int
    dtype: str

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.width * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True)
class Embedding:
    spec: TensorSpec
    data: memoryview  # [num_rows, width], row-major
    work_s: float = field(default=0, compare=False)  # the tower's time on it, if it is fresh
