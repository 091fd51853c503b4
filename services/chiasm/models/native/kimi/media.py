"""Kimi's resize rule: shrink to a patch limit, never enlarge, then pad with black.

Qwen's similar-looking rule rounds and stretches instead, which gives other pixels.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
from PIL.Image import Image
from pydantic import Field

from chiasm.models.media import (
    Clip,
    MediaPlan,
    Options,
    Pixels,
    Size,
    TunedRules,
    VideoOptions,
    option_error,
    padded,
    parse_options,
)
from chiasm.wire.types import Grid, Layout, UnitShape

LOW_DETAIL_PATCHES = 1024  # a square of 448 pixels, 256 tokens


@dataclass(frozen=True)
class KimiRules(TunedRules):
    patch_size: int
    merge_side: int
    max_patches: int  # a soft limit: truncation and padding overshoot it
    max_side_patches: int = 510  # Kimi-VL's rotary table ends before 512
    chunk_frames: int = 1

    @abstractmethod
    def _fit(self, size: Size, max_patches: int) -> Size:
        """The size after shrinking, before padding."""

    def cheapest(self) -> Self:
        return replace(self, max_patches=min(self.max_patches, LOW_DETAIL_PATCHES))

    def drawing_size(self, size: Size) -> Size:
        return self._fit(size, self.max_patches)

    def plan_image(self, size: Size) -> MediaPlan:
        return self._plan(("", ""), self.drawing_size(size), [1])

    def makes(self, shape: UnitShape) -> bool:
        return (
            0 < shape.frames <= self.chunk_frames
            and 0 < shape.num_rows <= self.max_unit_rows
            and shape == self._shape((shape.width, shape.height), shape.frames)
        )

    def grid(self, shape: UnitShape) -> Grid:
        step = self.patch_size * self.merge_side
        return Grid(shape.height // step, shape.width // step)

    @property
    def max_unit_rows(self) -> int:
        return self._most_rows(self.max_patches)

    def _most_rows(self, max_patches: int) -> int:
        """A grid of a x b patches has (a - 1)(b - 1) within the limit, and each side is padded."""
        longest, merge = self.max_side_patches, self.merge_side
        sides = longest + min(longest, max_patches / (longest - 1) + 1)
        return math.ceil((max_patches + (merge + 1) * sides + merge**2) / merge**2)

    def _plan(self, texts: Sequence[str], size: Size, frames_per_unit: Sequence[int]) -> MediaPlan:
        units = tuple(self._shape(size, count) for count in frames_per_unit)

        def cut(frames: Iterator[Image]) -> Iterator[Pixels]:
            for unit in units:
                resized = [self.resized(frame, size) for frame in islice(frames, unit.frames)]
                yield padded(resized, self._shape(size, len(resized)))

        return MediaPlan(Layout(tuple(texts), units), cut)

    def _shape(self, size: Size, frames: int) -> UnitShape:
        step = self.patch_size * self.merge_side
        columns, rows = (math.ceil(side / step) for side in size)
        return UnitShape(frames, rows * step, columns * step, rows * columns)

    @property
    def _max_side(self) -> int:
        return self.max_side_patches * self.patch_size

    def _scaled(self, size: Size, scale: float) -> Size:
        width, height = (min(max(1, int(side * scale)), self._max_side) for side in size)
        return width, height


class KimiVlOptions(Options):
    in_token_limit: int | None = Field(None, ge=4)  # counts patches, despite its name


class KimiVlRules(KimiRules):
    def with_options(self, options: Mapping[str, object]) -> Self:
        given = parse_options(KimiVlOptions, options).in_token_limit
        return replace(self, max_patches=_lowered("in_token_limit", given, self.max_patches))

    def _fit(self, size: Size, max_patches: int) -> Size:
        num_patches = (size[0] // self.patch_size) * (size[1] // self.patch_size)
        scale = math.sqrt(max_patches / num_patches) if num_patches > max_patches else 1
        if int(max(size) * scale) > self._max_side:  # the reference refuses these
            scale = self._max_side / max(size)
        return self._scaled(size, scale)


class KimiK25Options(VideoOptions):
    in_patch_limit: int | None = Field(None, ge=4)
    in_patch_limit_each_frame: int | None = Field(None, ge=4)


@dataclass(frozen=True)
class KimiK25Rules(KimiRules):
    max_frame_patches: int = 4096
    fps: float = 2
    max_frames: int | None = None

    @property
    def takes_video(self) -> bool:
        return True

    def with_options(self, options: Mapping[str, object]) -> Self:
        given = parse_options(KimiK25Options, options)
        return replace(
            self,
            max_patches=_lowered("in_patch_limit", given.in_patch_limit, self.max_patches),
            max_frame_patches=_lowered(
                "in_patch_limit_each_frame", given.in_patch_limit_each_frame, self.max_frame_patches
            ),
            fps=given.fps or self.fps,
            max_frames=given.max_frames,
        )

    def cheapest(self) -> Self:
        cheap_frames = min(self.max_frame_patches, LOW_DETAIL_PATCHES)
        return replace(super().cheapest(), max_frame_patches=cheap_frames)

    @property
    def max_unit_rows(self) -> int:
        return self._most_rows(max(self.max_patches, self.max_frame_patches))

    def plan_video(self, clip: Clip) -> MediaPlan:
        count = max(1, round(clip.num_frames * min(self.fps, clip.fps) / clip.fps))
        spread = np.linspace(0, clip.num_frames - 1, min(count, self.max_frames or count))
        indices: list[int] = spread.round().astype(int).tolist()
        step = self.chunk_frames
        chunks = [indices[first : first + step] for first in range(0, len(indices), step)]
        opening = [
            f"{_timestamp(chunk[0] / clip.fps)}<|media_begin|>video<|media_content|>"
            for chunk in chunks
        ]
        texts = [opening[0], *(f"<|media_end|>{text}" for text in [*opening[1:], ""])]
        size = self._fit(clip.size, self.max_frame_patches)
        plan = self._plan(texts, size, [len(chunk) for chunk in chunks])
        return replace(plan, frame_indices=tuple(indices))

    def _fit(self, size: Size, max_patches: int) -> Size:
        num_patches = math.prod(max(1, side // self.patch_size) for side in size)
        scale = min(1, math.sqrt(max_patches / num_patches), self._max_side / max(size))
        return self._scaled(size, scale)


def _lowered(name: str, given: int | None, limit: int) -> int:
    # The decoder's buffers are sized for the checkpoint's limit.
    if given is not None and given > limit:
        raise option_error(name, f"the most that this model takes is {limit}")
    return given or limit


def _timestamp(seconds: float) -> str:
    minutes, whole = divmod(int(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}.{int(seconds % 1 * 1000):03}"
