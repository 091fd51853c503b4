"""What a TIFF's tags say of its pages."""

from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any

from PIL.ExifTags import Base as Tag
from PIL.Image import Exif, Image
from PIL.TiffImagePlugin import COMPRESSION_INFO, PREFIXES

from chiasm.models.media import Size
from chiasm.runtime.errors import InvalidRequest

MAX_FRAMES = 10_000
THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
FLOATING_POINT = 3  # a value of the SampleFormat tag
USUAL_COMPRESSIONS = {1, 2, 3, 4, 5, 7, 8, 32773, 32946}
MAX_PIXEL_ASPECT = 4


def page_frames(image: Image) -> list[int]:
    """The indices of the frames that are pages, and not thumbnails or masks."""
    pages: list[int] = []
    for frame in range(MAX_FRAMES):
        try:
            image.seek(frame)
        except EOFError:
            return pages or [0]
        if not image.getexif().get(Tag.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
            pages.append(frame)
    raise InvalidRequest(f"The TIFF has over {MAX_FRAMES:,} pages.", code="too_many_pages")


def shown_size(image: Image) -> Size:
    """The size with square pixels. A fax has half as many lines to the inch as columns."""
    tags, (width, height) = image.getexif(), image.size
    with suppress(LookupError, TypeError, ZeroDivisionError):
        aspect = float(tags[Tag.XResolution]) / float(tags[Tag.YResolution])
        if tags.get(Tag.Orientation, 1) >= 5:
            aspect = 1 / aspect
        if 1.1 < aspect < MAX_PIXEL_ASPECT:
            return width, round(height * aspect)
        if 1.1 < 1 / aspect < MAX_PIXEL_ASPECT:
            return round(width / aspect), height
    return width, height


def first_tags(file: bytes) -> Mapping[int, Any]:
    """The first page's tags, for a TIFF that Pillow does not open. Empty for any other file."""
    tags = Exif()
    if file.startswith(tuple(PREFIXES)):
        with suppress(Exception):  # its parser raises nearly anything for a damaged file
            tags.load_from_fp(BytesIO(file))
            return dict(tags)
    return {}


def unreadable_kind(tags: Mapping[int, Any]) -> str:
    """Why a TIFF may have failed though it is sound. Empty if it is of a usual kind."""
    formats, compression = tags.get(Tag.SampleFormat, 1), tags.get(Tag.Compression, 1)
    if compression not in USUAL_COMPRESSIONS:
        name = COMPRESSION_INFO.get(compression, f"method {compression}")
        return f"a TIFF compressed with {name}, which cannot be read"
    if isinstance(formats, tuple) and len(formats) > 1 and FLOATING_POINT in formats:
        return "a TIFF with floating-point colour, which cannot be read; save it with 8 or 16 bits"
    return ""
