"""Qwen's resize rule: stretch each side to the nearest whole token, within limits on the area."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, Self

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
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Grid, Layout, UnitShape

UNIT_FRAMES = 2
MAX_ASPECT = 200
LOW_DETAIL_ROWS = 256
# What the published checkpoints have, for one that leaves them out.
IMAGE_AREAS = {"shortest_edge": 65536, "longest_edge": 16777216}
VIDEO_AREAS = {"shortest_edge": 4096, "longest_edge": 25165824}


class Areas(Options):
    """Bounds on a picture's area in pixels. transformers' names for them speak of edges."""

    shortest_edge: int | None = Field(None, ge=1)
    longest_edge: int | None = Field(None, ge=1)


class QwenOptions(VideoOptions):
    min_pixels: int | None = Field(None, ge=1)
    max_pixels: int | None = Field(None, ge=1)
    size: Areas | None = None
    do_sample_frames: Literal[True] = True


@dataclass(frozen=True)
class QwenRules(TunedRules):
    step: int  # pixels on a side of one token
    min_pixels: int
    max_pixels: int
    pixel_limit: int  # the most that a request may set max_pixels to
    min_clip_pixels: int  # of all sampled frames together
    max_clip_pixels: int
    max_frame_pixels: int | None
    fps: float
    min_frames: int
    max_frames: int

    @classmethod
    def parse(
        cls, image: Mapping[str, Any], video: Mapping[str, Any], step: int, usual_rows: int
    ) -> Self:
        """An image has at most `usual_rows` tokens, unless its request asks for more."""
        low, high = _areas(image, IMAGE_AREAS)
        clip_low, clip_high = _areas(video, VIDEO_AREAS)
        capped = video.get("cap_pixels_per_frame")
        return cls(
            step=step,
            min_pixels=low,
            max_pixels=min(high, usual_rows * step**2),
            pixel_limit=high,
            min_clip_pixels=clip_low,
            max_clip_pixels=clip_high,
            max_frame_pixels=video.get("max_video_tokens", 768) * step**2 if capped else None,
            fps=float(video.get("fps") or 2),
            min_frames=video.get("min_frames") or 4,
            max_frames=video.get("max_frames") or 768,
        )

    @property
    def takes_video(self) -> bool:
        return True

    def with_options(self, options: Mapping[str, object]) -> Self:
        """As in transformers, `size` bounds images and clips, and the other two only images."""
        given = parse_options(QwenOptions, options)
        size = given.size or Areas.model_validate({})
        low, high = given.min_pixels or size.shortest_edge, given.max_pixels or size.longest_edge
        for name, value in (("min_pixels", low), ("max_pixels", given.max_pixels)):
            if (value or 0) > self.pixel_limit:
                raise option_error(name, f"the most that this model takes is {self.pixel_limit}")
        if low and high and low > high:
            raise option_error("min_pixels", "it is over max_pixels")
        high = min(high, self.pixel_limit) if high else max(self.max_pixels, low or 0)
        return replace(
            self,
            min_pixels=low or min(self.min_pixels, high),
            max_pixels=high,
            min_clip_pixels=size.shortest_edge or self.min_clip_pixels,
            max_clip_pixels=size.longest_edge or self.max_clip_pixels,
            fps=given.fps or self.fps,
            max_frames=given.max_frames or self.max_frames,
        )

    def cheapest(self) -> Self:
        pixels = LOW_DETAIL_ROWS * self.step**2
        return replace(
            self,
            min_pixels=min(self.min_pixels, pixels),
            max_pixels=min(self.max_pixels, pixels),
            max_frame_pixels=min(self.max_frame_pixels or pixels, pixels),
        )

    def makes(self, shape: UnitShape) -> bool:
        return (
            0 < shape.frames <= UNIT_FRAMES
            and 0 < shape.num_rows <= self.max_unit_rows
            and shape == self._shape((shape.width, shape.height), shape.frames)
            and shape.width % self.step == shape.height % self.step == 0
        )

    def grid(self, shape: UnitShape) -> Grid:
        return Grid(shape.height // self.step, shape.width // self.step)

    @property
    def max_unit_rows(self) -> int:
        # A thin image keeps one token on its short side, however low the limit.
        return max(self.pixel_limit // self.step**2, 2 * MAX_ASPECT)

    def drawing_size(self, size: Size) -> Size:
        return self._fit(size, self.min_pixels, self.max_pixels)

    def plan_image(self, size: Size) -> MediaPlan:
        return self._plan(("", ""), self.drawing_size(size), [1])

    def plan_video(self, clip: Clip) -> MediaPlan:
        """Each pair of frames is a picture with its time before it. A last frame stands alone,
        which the tower reads as a pair of equal frames."""
        count = max(int(clip.duration_s * self.fps), self.min_frames)
        count = min(count, self.max_frames, clip.num_frames)
        indices: list[int] = np.linspace(0, clip.num_frames - 1, count).round().astype(int).tolist()
        pairs = [indices[first : first + UNIT_FRAMES] for first in range(0, count, UNIT_FRAMES)]
        times = [(pair[0] / clip.fps + pair[-1] / clip.fps) / 2 for pair in pairs]
        openings = [f"<{time:.1f} seconds><|vision_start|>" for time in times]
        texts = [openings[0], *(f"<|vision_end|>{text}" for text in [*openings[1:], ""])]
        plan = self._plan(texts, self._fit_frames(clip.size, count), list(map(len, pairs)))
        return replace(plan, frame_indices=tuple(indices))

    def _fit_frames(self, size: Size, count: int) -> Size:
        count, most = max(count, UNIT_FRAMES), self.max_clip_pixels
        if self.max_frame_pixels:
            share = min(self.max_frame_pixels, most // count)
            most = count * max(share, int(self.min_clip_pixels * 1.05))
        if min(size) < self.step:
            scale = self.step / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        whole_pairs = math.ceil(count / UNIT_FRAMES) * UNIT_FRAMES
        return self._fit(size, self.min_clip_pixels, most, whole_pairs)

    def _fit(self, size: Size, least: int, most: int, frames: int = 1) -> Size:
        """The size after resizing, computed in transformers' order so that it rounds alike."""
        thinnest = math.ceil(max(size) / MAX_ASPECT)  # the reference refuses a thinner one
        sides, step = [max(side, thinnest) for side in size], self.step
        fitted = [round(side / step) * step for side in sides]
        if frames * math.prod(fitted) > most:
            excess = math.sqrt(frames * math.prod(sides) / most)
            fitted = [math.floor(side / excess / step) * step for side in sides]
        elif frames * math.prod(fitted) < least:
            lack = math.sqrt(least / (frames * math.prod(sides)))
            fitted = [math.ceil(side * lack / step) * step for side in sides]
        return max(fitted[0], step), max(fitted[1], step)

    def _plan(self, texts: Sequence[str], size: Size, frames_per_unit: Sequence[int]) -> MediaPlan:
        units = tuple(self._shape(size, count) for count in frames_per_unit)
        if units[0].num_rows > self.max_unit_rows:
            raise InvalidRequest(
                f"One picture would be {units[0].num_rows} tokens, and this model takes "
                f"{self.max_unit_rows}. Lower min_pixels or size in mm_processor_kwargs."
            )

        def cut(frames: Iterator[Image]) -> Iterator[Pixels]:
            for unit in units:
                resized = [self.resized(frame, size) for frame in islice(frames, unit.frames)]
                yield padded(resized, self._shape(size, len(resized)))

        return MediaPlan(Layout(tuple(texts), units), cut)

    def _shape(self, size: Size, frames: int) -> UnitShape:
        width, height = size
        return UnitShape(frames, height, width, (height // self.step) * (width // self.step))


def _areas(config: Mapping[str, Any], usual: Mapping[str, int]) -> tuple[int, int]:
    size = {**usual, **{name: area for name, area in (config.get("size") or {}).items() if area}}
    return (
        config.get("min_pixels") or size["shortest_edge"],
        config.get("max_pixels") or size["longest_edge"],
    )
