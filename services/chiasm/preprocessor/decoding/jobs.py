"""What a worker does with a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from PIL.Image import Image

from chiasm.cache.keys import unit_key
from chiasm.models.media import MediaRules, Plan
from chiasm.preprocessor.decoding.images import ImageFile
from chiasm.units import Layout


@dataclass(frozen=True)
class Recipe:
    """How to read one file."""

    kind: Literal["image", "video"]
    rules: MediaRules
    max_pixels: int

    def open(self, file: bytes) -> tuple[Plan, Callable[[], Iterator[Image]]]:
        image = ImageFile(file, self.max_pixels)
        return self.rules.plan_image(image.size), lambda: iter([image.decode()])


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

    def __call__(self, file: bytes) -> Iterator[tuple[bytes, memoryview]]:
        plan, decode = self.recipe.open(file)
        assert plan.layout == self.layout
        for shape, pixels in zip(plan.layout.units, plan.cut(decode()), strict=True):
            assert pixels.shape == (shape.frames, shape.height, shape.width, 3)
            data = pixels.ravel().data
            yield unit_key(self.fingerprint, self.cache_salt, shape, data), data
