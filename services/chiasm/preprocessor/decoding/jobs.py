"""What a worker does with a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from PIL.Image import Image

from chiasm.cache.keys import unit_key
from chiasm.errors import InvalidRequest
from chiasm.models.media import MediaRules, Plan
from chiasm.preprocessor.decoding.images import ImageFile
from chiasm.units import Layout


@dataclass(frozen=True)
class Recipe:
    """How to read one file."""

    kind: Literal["image", "video"]
    rules: MediaRules
    max_pixels: int
    max_frames: int = 1

    def open(self, file: bytes) -> tuple[Plan, Callable[[], Iterator[Image]]]:
        """The file's plan, and a function that decodes the frames that the plan wants."""
        if self.kind == "image":
            image = ImageFile(file, self.max_pixels)
            return self.rules.plan_image(image.size), lambda: iter([image.decode()])
        # FFmpeg is large, and most workers never see a video.
        from chiasm.preprocessor.decoding.videos import VideoFile

        video = VideoFile(file, self.max_pixels)
        plan = self.rules.plan_video(video.clip)
        if len(plan.frame_indices) > self.max_frames:
            raise InvalidRequest(
                f"The model would take {len(plan.frame_indices)} frames of this video; "
                f"the limit is {self.max_frames}. "
                "Shorten it, or set fps or max_frames in mm_processor_kwargs.",
                code="too_many_frames",
            )
        return plan, lambda: video.frames(plan.frame_indices)


@dataclass(frozen=True)
class Measure:
    """Yields the file's layout, from its header."""

    recipe: Recipe

    def __call__(self, file: bytes) -> Iterator[tuple[Layout, bytes]]:
        yield self.recipe.open(file)[0].layout, b""


@dataclass(frozen=True)
class Cut:
    """Yields each unit's key and pixels."""

    recipe: Recipe
    layout: Layout
    fingerprint: str
    cache_salt: str
    keys_only: bool = False

    def __call__(self, file: bytes) -> Iterator[tuple[bytes, memoryview]]:
        plan, decode = self.recipe.open(file)
        assert plan.layout == self.layout
        for shape, pixels in zip(plan.layout.units, plan.cut(decode()), strict=True):
            assert pixels.shape == (shape.frames, shape.height, shape.width, 3)
            data = pixels.ravel().data
            key = unit_key(self.fingerprint, self.cache_salt, shape, data)
            yield key, data[:0] if self.keys_only else data
