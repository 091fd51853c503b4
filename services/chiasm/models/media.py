"""How a family turns pictures into units: the part of a family that preprocessors run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from chiasm.models.resizing import ResizerName, resize
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Grid, Layout, UnitShape

Pixels: TypeAlias = NDArray[np.uint8]  # [frames, height, width, 3]
Kind: TypeAlias = Literal["image", "video", "audio"]
Size: TypeAlias = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Clip:
    """A video's geometry, upright."""

    size: Size
    num_frames: int
    fps: float

    @property
    def duration_s(self) -> float:
        return self.num_frames / self.fps


@dataclass(frozen=True)
class MediaPlan:
    """What a file becomes. It follows from the file's header, before any pixel is decoded."""

    layout: Layout
    # Takes the upright RGB frames that `frame_indices` names, and yields each unit's pixels.
    # A clip's frames may begin with those of any of its units.
    cut: Callable[[Iterator[Image]], Iterator[Pixels]]
    frame_indices: tuple[int, ...] = (0,)


class Options(BaseModel):
    """The mm_processor_kwargs that a family takes."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class VideoOptions(Options):
    fps: float | None = Field(None, gt=0, le=60)
    max_frames: int | None = Field(None, ge=1)


SomeOptions = TypeVar("SomeOptions", bound=Options)


@dataclass(frozen=True, kw_only=True)
class MediaRules(ABC):
    """A family's preprocessing settings. Each family's subclass is a frozen dataclass too."""

    resizer: ResizerName = "pillow"  # each request sets it

    def resized(self, image: Image, size: Size, resample: Resampling = Resampling.BICUBIC) -> Image:
        return resize(image, size, resample, self.resizer)

    @property
    def takes_video(self) -> bool:
        return False

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("image", "video") if self.takes_video else ("image",)

    def check_count(self, kind: Kind, count: int) -> None:
        """Raises InvalidRequest unless a prompt may hold so many items of this kind."""
        if count and kind not in self.kinds:
            raise unsupported_media(kind)

    def check_mix(self, kinds: Collection[str]) -> None:  # noqa: B027
        """Raises InvalidRequest unless a prompt may hold these kinds together."""

    @abstractmethod
    def with_options(self, options: Mapping[str, object]) -> Self:
        """These rules under a request's mm_processor_kwargs. Raises InvalidRequest."""

    @abstractmethod
    def cheapest(self) -> Self:
        """These rules under `detail: "low"`."""

    @abstractmethod
    def plan_image(self, size: Size) -> MediaPlan: ...

    def drawing_size(self, size: Size) -> Size:
        """The size at which to draw a page, so that it need not be shrunk or enlarged."""
        return size

    def plan_video(self, clip: Clip) -> MediaPlan:
        raise unsupported_media("video")

    @property
    def sample_rate(self) -> int:
        """The rate at which the model hears."""
        raise unsupported_media("audio")

    def plan_audio(self, num_samples: int) -> Layout:
        """A sound is one unit."""
        raise unsupported_media("audio")

    @abstractmethod
    def makes(self, shape: UnitShape) -> bool:
        """Whether the tower can take a unit of this shape."""

    def grid(self, shape: UnitShape) -> Grid:
        """How a unit's embedding rows lie in the picture. By default they have no places."""
        return Grid(1, shape.num_rows)


class TunedRules(MediaRules):
    """Rules that know a unit's rows without asking an encoder."""

    @property
    @abstractmethod
    def max_unit_rows(self) -> int:
        """No unit has more embedding rows, whatever the file and the options."""


def parse_options(kind: type[SomeOptions], options: Mapping[str, object]) -> SomeOptions:
    try:
        return kind.model_validate({k: v for k, v in options.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(str(part)[:60] for part in first["loc"])
        raise option_error(
            name, f"{first['msg']}. This model takes: {', '.join(kind.model_fields)}"
        ) from None


def unsupported_media(kind: str, why: str = "") -> InvalidRequest:
    what = "images or documents" if kind == "image" else kind
    return InvalidRequest(
        f"This model does not take {what}{why and f': {why}'}.", code="unsupported_media"
    )


def option_error(name: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"mm_processor_kwargs.{name}: {problem}.", "mm_processor_kwargs")


def padded(frames: Sequence[Image], shape: UnitShape) -> Pixels:
    """The frames, with black to the right and below as far as the unit's size."""
    width, height = frames[0].size
    if (1, height, width) == (shape.frames, shape.height, shape.width):
        return np.asarray(frames[0])[np.newaxis]
    pixels = np.zeros((shape.frames, shape.height, shape.width, 3), np.uint8)
    for target, frame in zip(pixels, frames, strict=True):
        target[:height, :width] = np.asarray(frame)
    return pixels
