"""What a worker does with a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from chiasm.cache.keys import unit_key
from chiasm.models.media import MediaPlan, MediaRules
from chiasm.preprocessor.formats import frame_list
from chiasm.preprocessor.formats.images import ImageFile
from chiasm.preprocessor.formats.pages import chosen_pages, joined
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Layout, UnitShape

if TYPE_CHECKING:
    from chiasm.preprocessor.formats.pdfs import PdfFile

Opened: TypeAlias = tuple[MediaPlan, Callable[[], Iterator[Image]]]

PDF_HEADER_BYTES = 1024  # viewers allow other bytes before the header
# A job opens the file anew, but it also holds its pixels and keeps other requests from a worker.
PAGES_PER_JOB, FRAMES_PER_JOB = 4, 16


@dataclass(frozen=True)
class DecodeOptions:
    """How to read one file."""

    kind: Literal["image", "video", "document", "audio"]
    rules: MediaRules
    max_pixels: int
    max_frames: int = 1  # of a video, or pages of any other file
    pages: str = ""  # as in "1-3,7"; empty for all
    page_break: str = ""  # the text between two pages
    part: slice | None = None  # of the chosen pages or a clip's units, if jobs share them
    source_key: bytes = b""
    max_samples: int = 0  # of a sound

    def layout(self, file: bytes) -> Layout:
        if self.kind == "audio":  # a browser's recording does not state its length
            return self.rules.plan_audio(len(self.samples(file)))
        return self.open(file)[0].layout

    def samples(self, file: bytes) -> NDArray[np.float32]:
        from chiasm.preprocessor.formats.sounds import read_sound

        return read_sound(file, self.rules.sample_rate, self.max_samples)

    def open(self, file: bytes) -> Opened:
        """The file's plan, and a function that decodes the frames that the plan wants."""
        return self._open_video(file) if self.kind == "video" else self._open_pages(file)

    def _open_pages(self, file: bytes) -> Opened:
        # PDFium and FFmpeg are large, so a worker loads each when it first needs it.
        book: ImageFile | PdfFile
        if self.kind == "document" and b"%PDF-" in file[:PDF_HEADER_BYTES]:
            from chiasm.preprocessor.formats import pdfs

            book = pdfs.PdfFile(file, self.max_pixels, self.rules)
        else:
            book = ImageFile(file, self.max_pixels)
        pages = chosen_pages(self.pages, book.num_pages, self.max_frames)
        pages, plans = pages[self.part or slice(None)], []
        for page in pages:
            book.turn_to(page)
            plans.append(self.rules.plan_image(book.size))

        def decode() -> Iterator[Image]:
            for page in pages:
                book.turn_to(page)
                yield book.decode()

        return joined(plans, pages, self.page_break), decode

    def _open_video(self, file: bytes) -> Opened:
        from chiasm.preprocessor.formats.videos import VideoFile

        video: frame_list.FrameList | VideoFile
        if file.startswith(frame_list.MAGIC):
            video = frame_list.FrameList(file, self.max_pixels)
        else:
            video = VideoFile(file, self.max_pixels, self.source_key)
        plan = self.rules.plan_video(video.clip)
        if len(plan.frame_indices) > self.max_frames:
            raise InvalidRequest(
                f"The model would take {len(plan.frame_indices)} frames of this video; "
                f"the limit is {self.max_frames}. "
                "Shorten it, or set fps or max_frames in mm_processor_kwargs.",
                code="too_many_frames",
            )
        if self.part:
            plan = _part_of_clip(plan, self.part)
        return plan, lambda: video.frames(plan.frame_indices)


def _part_of_clip(plan: MediaPlan, part: slice) -> MediaPlan:
    starts = list(accumulate((unit.frames for unit in plan.layout.units), initial=0))
    units = plan.layout.units[part]
    indices = plan.frame_indices[starts[part.start] : starts[part.stop]]
    return MediaPlan(_bare(units), lambda frames: islice(plan.cut(frames), len(units)), indices)


def _bare(units: tuple[UnitShape, ...]) -> Layout:
    return Layout(("",) * (len(units) + 1), units)


@dataclass(frozen=True)
class ProbeJob:
    """Yields the file's layout, from its header."""

    options: DecodeOptions

    def __call__(self, file: bytes) -> Iterator[tuple[Layout, bytes]]:
        yield self.options.layout(file), b""


@dataclass(frozen=True)
class DecodeJob:
    """Yields each unit's key and pixels."""

    options: DecodeOptions
    layout: Layout
    fingerprint: str
    cache_salt: str
    keys_only: bool = False

    def split(self) -> Iterator[tuple[int, "DecodeJob"]]:
        """Jobs that each take a few pages or frames, with the index of each one's first unit."""
        units, pieces, step = self.layout.units, self.layout.units_per_page, PAGES_PER_JOB
        if self.options.kind == "video":
            pieces, step = (1,) * len(units), max(1, FRAMES_PER_JOB // units[0].frames)
        if len(pieces) <= step:
            yield 0, self
            return
        starts = list(accumulate(pieces, initial=0))
        for first in range(0, len(pieces), step):
            end = min(first + step, len(pieces))
            options = replace(self.options, part=slice(first, end))
            layout = _bare(units[starts[first] : starts[end]])
            yield starts[first], replace(self, options=options, layout=layout)

    def __call__(self, file: bytes) -> Iterator[tuple[bytes, memoryview]]:
        for shape, values in zip(self.layout.units, self._cut(file), strict=True):
            data = values.ravel().view(np.uint8).data
            assert data.nbytes == shape.num_bytes
            key = unit_key(self.fingerprint, self.cache_salt, shape, data)
            yield key, data[:0] if self.keys_only else data

    def _cut(self, file: bytes) -> Iterator[NDArray[Any]]:
        if self.options.kind == "audio":
            yield self.options.samples(file)
            return
        plan, decode = self.options.open(file)
        for shape, pixels in zip(self.layout.units, plan.cut(decode()), strict=True):
            assert pixels.shape == (shape.frames, shape.height, shape.width, 3)
            yield pixels
