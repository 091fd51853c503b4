"""SmolVLM's tiling. The arithmetic keeps the reference's order, so that it rounds alike."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import numpy as np
from num2words import num2words
from PIL.Image import Image, Resampling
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

FENCE = "<fake_token_around_image>"
OVERVIEW = f"{FENCE}<global-img>"
MAX_TILES_A_SIDE = 6  # the vocabulary has markers up to <row_6_col_6>
MAX_EDGE = 4096


class SizeOption(Options):
    longest_edge: int = Field(ge=2)


class SmolVlmOptions(VideoOptions):
    do_image_splitting: bool | None = None
    size: SizeOption | None = None


@dataclass(frozen=True)
class SmolVlmRules(TunedRules):
    longest_edge: int
    tile_size: int
    tile_rows: int
    split: bool
    resample: Resampling
    fps: float
    max_frames: int  # 0 for SmolVLM 1, which was not trained on video

    @classmethod
    def parse(cls, config: Mapping[str, Any], tile_rows: int) -> Self:
        video = config.get("video_sampling", {})
        return cls(
            longest_edge=min(config["size"]["longest_edge"], MAX_EDGE),
            tile_size=config["max_image_size"]["longest_edge"],
            tile_rows=tile_rows,
            split=config.get("do_image_splitting", True),
            resample=Resampling(config.get("resample", Resampling.LANCZOS)),
            fps=float(video.get("fps", 1)),
            max_frames=video.get("max_frames", 0),
        )

    def with_options(self, options: Mapping[str, object]) -> Self:
        given = parse_options(SmolVlmOptions, options)
        if (given.max_frames or 0) > self.max_frames:
            raise option_error("max_frames", f"the most that this model takes is {self.max_frames}")
        rules = replace(
            self, fps=given.fps or self.fps, max_frames=given.max_frames or self.max_frames
        )
        if given.do_image_splitting is not None:
            rules = replace(rules, split=given.do_image_splitting)
        if given.size:
            if given.size.longest_edge > (most := min(MAX_TILES_A_SIDE * self.tile_size, MAX_EDGE)):
                raise option_error("size.longest_edge", f"the most that this model takes is {most}")
            rules = replace(rules, longest_edge=given.size.longest_edge)
        return rules

    def cheapest(self) -> Self:
        return replace(self, split=False)

    def makes(self, shape: UnitShape) -> bool:
        return shape == self._tile

    def grid(self, shape: UnitShape) -> Grid:
        side = math.isqrt(shape.num_rows)
        return Grid(side, side)

    @property
    def max_unit_rows(self) -> int:
        return self.tile_rows

    def drawing_size(self, size: Size) -> Size:
        return _scale_long_side(size, self.longest_edge)

    def plan_image(self, size: Size) -> MediaPlan:
        tile = self.tile_size
        scaled = _scale_long_side(size, self.longest_edge)
        columns, rows = self._grid(scaled) if self.split else (1, 1)
        cells = [(row, column) for row in range(rows) for column in range(columns)]
        if len(cells) == 1:
            cells = []
        texts = []
        for row, column in cells:
            line_break = "\n" if row > 0 and column == 0 else ""
            texts.append(f"{line_break}{FENCE}<row_{row + 1}_col_{column + 1}>")
        texts += [f"\n\n{OVERVIEW}" if cells else OVERVIEW, FENCE]

        def cut(frames: Iterator[Image]) -> Iterator[Pixels]:
            image = self.resized(next(frames), scaled, self.resample)
            image = self.resized(image, (columns * tile, rows * tile), self.resample)
            for row, column in cells:
                left, top = column * tile, row * tile
                yield padded([image.crop((left, top, left + tile, top + tile))], self._tile)
            yield padded([self.resized(image, (tile, tile), self.resample)], self._tile)

        return MediaPlan(Layout(tuple(texts), (self._tile,) * (len(cells) + 1)), cut)

    @property
    def takes_video(self) -> bool:
        return self.max_frames > 0

    def plan_video(self, clip: Clip) -> MediaPlan:
        """Each sampled frame is an unsplit image."""
        indices = self._sample(clip)
        times = [divmod(int(index / clip.fps), 60) for index in indices]
        openings = [
            f"\nFrame from {minutes:02}:{seconds:02}:{OVERVIEW}" for minutes, seconds in times
        ]
        introduction = (
            f"You are provided the following series of {num2words(len(indices))} frames "
            f"from a {timedelta(seconds=int(clip.duration_s))} [H:MM:SS] video.\n"
        )
        texts = [introduction + openings[0], *(FENCE + text for text in [*openings[1:], "\n\n"])]
        cut_frame = self.cheapest().plan_image(clip.size).cut
        return MediaPlan(
            Layout(tuple(texts), (self._tile,) * len(indices)),
            lambda frames: (next(cut_frame(frames)) for _ in indices),
            tuple(indices),
        )

    def _sample(self, clip: Clip) -> list[int]:
        count = max(1, min(round(self.fps * clip.duration_s), self.max_frames))
        first, last = 0, clip.num_frames - 1
        if clip.duration_s - 2 > self.max_frames * self.fps:  # a long clip loses a second each end
            first, last = int(clip.fps), min(last, int(clip.num_frames - clip.fps))
        return sorted(set(np.linspace(first, last, count, dtype=int).tolist()))

    @property
    def _tile(self) -> UnitShape:
        return UnitShape(1, self.tile_size, self.tile_size, self.tile_rows)

    def _grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows: the long side rounded up to whole tiles, then the short side."""
        long_tiles = math.ceil(max(size) / self.tile_size)
        short_side = _short_side(size, long_tiles * self.tile_size)
        short_tiles = max(1, math.ceil(short_side / self.tile_size))
        return (long_tiles, short_tiles) if size[0] >= size[1] else (short_tiles, long_tiles)


def _short_side(size: Size, long_side: int) -> int:
    aspect = size[0] / size[1]
    return int(long_side / aspect if size[0] >= size[1] else long_side * aspect)


def _scale_long_side(size: Size, long_side: int) -> Size:
    short_side = _short_side(size, long_side)
    short_side = max(1, short_side + short_side % 2)
    return (long_side, short_side) if size[0] >= size[1] else (short_side, long_side)
