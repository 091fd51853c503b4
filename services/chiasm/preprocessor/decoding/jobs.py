"""What a worker does with a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, TypeAlias

from PIL.Image import Image

from chiasm.cache.keys import unit_key
from chiasm.errors import InvalidRequest
from chiasm.models.media import MediaRules, Plan
from chiasm.preprocessor.decoding import frame_list
from chiasm.preprocessor.decoding.images import ImageFile
from chiasm.preprocessor.decoding.pages import chosen_pages, joined
from chiasm.units import Layout

if TYPE_CHECKING:
    from chiasm.preprocessor.decoding.pdfs import PdfFile

Opened: TypeAlias = tuple[Plan, Callable[[], Iterator[Image]]]

PDF_HEADER_BYTES = 1024  # viewers allow other bytes before the header
PAGES_PER_JOB = 4  # each job opens the file anew, and holds its pages' pixels


@dataclass(frozen=True)
class Recipe:
    """How to read one file."""

    kind: Literal["image", "video", "document"]
    rules: MediaRules
    max_pixels: int
    max_frames: int = 1  # of a video, or pages of any other file
    pages: str = ""  # as in "1-3,7"; empty for all
    page_break: str | None = None  # None for a caller that does not know of pages
    part: slice | None = None  # of the chosen pages, if several jobs share them

    def open(self, file: bytes) -> Opened:
        """The file's plan, and a function that decodes the frames that the plan wants."""
        return self._open_video(file) if self.kind == "video" else self._open_pages(file)

    def _open_pages(self, file: bytes) -> Opened:
        # PDFium and FFmpeg are large, so a worker loads each when it first needs it.
        book: ImageFile | PdfFile
        if self.kind == "document" and b"%PDF-" in file[:PDF_HEADER_BYTES]:
            from chiasm.preprocessor.decoding import pdfs

            book = pdfs.PdfFile(file, self.max_pixels, self.rules)
        else:
            book = ImageFile(file, self.max_pixels)
        pages = chosen_pages(self.pages, book.num_pages, self.max_frames)
        if len(pages) > 1 and self.page_break is None:
            message = f"The file has {len(pages)} pages. Send each as an image of its own."
            raise InvalidRequest(message, code="too_many_pages")
        pages, plans = pages[self.part or slice(None)], []
        for page in pages:
            book.turn_to(page)
            plans.append(self.rules.plan_image(book.size))

        def decode() -> Iterator[Image]:
            for page in pages:
                book.turn_to(page)
                yield book.decode()

        return joined(plans, self.page_break or ""), decode

    def _open_video(self, file: bytes) -> Opened:
        from chiasm.preprocessor.decoding.videos import VideoFile

        is_list = file.startswith(frame_list.MAGIC)
        video = (frame_list.FrameList if is_list else VideoFile)(file, self.max_pixels)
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

    def split(self) -> Iterator[tuple[int, "Cut"]]:
        """Jobs that each take a few pages, with the index of each one's first unit."""
        starts = list(accumulate(self.layout.units_per_page, initial=0))
        if len(self.layout.units_per_page) <= PAGES_PER_JOB:
            yield 0, self
            return
        for page in range(0, len(starts) - 1, PAGES_PER_JOB):
            end = min(page + PAGES_PER_JOB, len(starts) - 1)
            units = self.layout.units[starts[page] : starts[end]]
            recipe = replace(self.recipe, part=slice(page, end))
            layout = Layout(("",) * (len(units) + 1), units)
            yield starts[page], replace(self, recipe=recipe, layout=layout)

    def __call__(self, file: bytes) -> Iterator[tuple[bytes, memoryview]]:
        plan, decode = self.recipe.open(file)
        assert plan.layout.units == self.layout.units
        for shape, pixels in zip(plan.layout.units, plan.cut(decode()), strict=True):
            assert pixels.shape == (shape.frames, shape.height, shape.width, 3)
            data = pixels.ravel().data
            key = unit_key(self.fingerprint, self.cache_salt, shape, data)
            yield key, data[:0] if self.keys_only else data
