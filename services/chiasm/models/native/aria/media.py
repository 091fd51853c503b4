"""Aria's crops. The references pad each to a square and mask the padding; we leave it out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from PIL.Image import Image

from chiasm.models.media import (
    MediaPlan,
    Options,
    Pixels,
    Size,
    TunedRules,
    option_error,
    padded,
    parse_options,
)
from chiasm.wire.types import Layout, UnitShape

# The grids of a split image, as columns and rows: any with two to eight crops.
GRIDS = sorted(
    ((columns, rows) for columns in range(1, 9) for rows in range(1, 9) if 1 < columns * rows <= 8),
    key=math.prod,
)


class AriaOptions(Options):
    max_image_size: int | None = None
    split_image: bool | None = None


@dataclass(frozen=True)
class AriaRules(TunedRules):
    crop_size: int
    min_side: int
    split: bool
    patch_size: int
    rows_by_crop_size: Mapping[int, int]

    def with_options(self, options: Mapping[str, object]) -> Self:
        given = parse_options(AriaOptions, options)
        if given.max_image_size not in (None, *self.rows_by_crop_size):
            sizes = " or ".join(map(str, self.rows_by_crop_size))
            raise option_error("max_image_size", f"it must be {sizes}")
        split = self.split if given.split_image is None else given.split_image
        return replace(self, crop_size=given.max_image_size or self.crop_size, split=split)

    def cheapest(self) -> Self:
        return replace(self, crop_size=min(self.rows_by_crop_size), split=False)

    def makes(self, shape: UnitShape) -> bool:
        return shape.frames == 1 and any(
            shape.num_rows == rows
            and all(0 < x <= size and x % self.patch_size == 0 for x in (shape.height, shape.width))
            for size, rows in self.rows_by_crop_size.items()
        )

    @property
    def max_unit_rows(self) -> int:
        return max(self.rows_by_crop_size.values())

    def plan_image(self, size: Size) -> MediaPlan:
        """The whole image, then if it is split its crops in row-major order."""
        side = self.crop_size
        short_side = max(int(min(size) * (side / max(size))), self.min_side)
        fitted = (side, short_side) if size[0] >= size[1] else (short_side, side)
        columns, rows = self._grid(size) if self.split else (0, 0)
        whole, crop = self._shape(fitted), self._shape((side, side))

        def cut(frames: Iterator[Image]) -> Iterator[Pixels]:
            image = next(frames)
            yield padded([self.resized(image, fitted)], whole)
            if self.split:
                image = self.resized(image, (columns * side, rows * side))
                for top in range(0, image.height, side):
                    for left in range(0, image.width, side):
                        yield padded([image.crop((left, top, left + side, top + side))], crop)

        units = (whole, *[crop] * (columns * rows))
        return MediaPlan(Layout(("",) * (len(units) + 1), units), cut)

    def _shape(self, size: Size) -> UnitShape:
        """A patch counts if any of its pixels is real."""
        width, height = (math.ceil(side / self.patch_size) * self.patch_size for side in size)
        return UnitShape(1, height, width, self.rows_by_crop_size[self.crop_size])

    def _grid(self, size: Size) -> tuple[int, int]:
        """The authors' rule: the nearest aspect ratio, and of two such grids the finer one if the
        image would fill more than half of it. transformers' processor splits differently."""
        aspect = size[0] / size[1]
        nearest = min(GRIDS, key=lambda grid: abs(aspect - grid[0] / grid[1]))
        finer = (2 * nearest[0], 2 * nearest[1])
        half_filled = math.prod(size) > math.prod(finer) * self.crop_size**2 / 2
        return finer if finer in GRIDS and half_filled else nearest
