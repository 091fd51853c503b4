"""An image file, as upright 8-bit RGB."""

import struct
from contextlib import suppress
from fractions import Fraction
from io import BytesIO

import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from chiasm.models.media import Size
from chiasm.preprocessor.formats import tiffs
from chiasm.preprocessor.formats.colours import to_rgb
from chiasm.runtime.errors import InvalidRequest

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
ADVICE = (
    "Send JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC. A file or document part also takes a PDF, "
    "or UTF-8 text as base64."
)
# By EXIF orientation. ImageOps.exif_transpose has the same table, but decodes the pixels first,
# and a plan needs the upright size from the header alone.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A side of a million pixels is a small file, but resizing it builds enormous filter tables.
MAX_SIDE = 65535
END_OF_JPEG = b"\xff\xd9"
CLEAN_APERTURE = b"\0\0\0\x28clap"  # a box's length and type

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, decode_threads=1)
Image.MAX_IMAGE_PIXELS = None  # ImageFile applies the configured limit
# Keeps up to six freed blocks of 16 MiB, or each resize would fault its output in anew.
Image.core.set_blocks_max(6)  # type: ignore[attr-defined]


class ImageFile:
    """An image file, of which opening reads only the header. `size` and `decode` refer to an
    animation's first frame, or to the TIFF page that `turn_to` last selected."""

    def __init__(self, file: bytes, max_pixels: int) -> None:
        try:
            self._image = Image.open(BytesIO(file), formats=FORMATS)
        except UnidentifiedImageError:
            raise _invalid(f"The file is {_what_it_is(file)}.") from None
        except OSError as error:
            if "unsupported" not in str(error).lower():
                raise
            raise _invalid(f"The image is of a kind that cannot be read ({error}).") from None
        self._file, self._max_pixels = file, max_pixels
        self._pages = tiffs.page_frames(self._image) if self._image.format == "TIFF" else []
        self.num_pages = len(self._pages) or 1
        self.turn_to(0)

    def turn_to(self, page: int) -> None:
        if self._pages:
            self._image.seek(self._pages[page])
        check_pixels(self._image.size, self._max_pixels)
        self._crop = _avif_crop(self._image, self._file)
        self._orientation = _orientation(self._image, self._file)
        width, height = tiffs.shown_size(self._image) if self._pages else self._image.size
        if self._crop:
            width, height = self._crop[2] - self._crop[0], self._crop[3] - self._crop[1]
        check_pixels((width, height), self._max_pixels)
        self._stored_size = self._image.size
        self.size: Size = (height, width) if self._orientation >= 5 else (width, height)

    def decode(self) -> Image.Image:
        image = to_rgb(self._loaded())
        if image.size != self._stored_size:
            raise ValueError("its pixels are not the size that its header gives")
        if self._crop:
            image = image.crop(self._crop)
        if self._orientation in UPRIGHT:
            image = image.transpose(UPRIGHT[self._orientation])
        if image.size != self.size:
            image = image.resize(self.size, Image.Resampling.BICUBIC)
        # Copy a TIFF's page, since selecting the next one would overwrite its pixels.
        return image.copy() if image is self._image and self.num_pages > 1 else image

    def _loaded(self) -> Image.Image:
        try:
            self._image.load()
        except OSError:
            if self._image.format == "JPEG" and (whole := _with_end_marker(self._file)):
                return whole
            if self._pages and (kind := tiffs.unreadable_kind(self._image.getexif())):
                raise _invalid(f"The file is {kind}.") from None
            raise
        return self._image


def check_pixels(size: Size, max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels or max(size) > MAX_SIDE:
        raise InvalidRequest(
            f"The picture is {width}x{height}; the limit is {max_pixels:,} pixels, "
            f"and {MAX_SIDE:,} on a side.",
            code="too_many_pixels",
        )


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"{problem} {ADVICE}", code="invalid_image")


def _what_it_is(file: bytes) -> str:
    start = file[:512].lstrip().lower()
    if not file:
        return "empty"
    if start.startswith(b"%pdf"):
        return "a PDF, which goes in a file or document part, not in an image part"
    if start.startswith(b"<"):
        return "an SVG drawing" if b"<svg" in start else "an HTML or XML page, not an image"
    if start.startswith(b"pk\x03\x04"):
        return "an Office document or a ZIP archive; a document must be saved as a PDF"
    if start[4:11] == b"ftypavi":
        return "an AVIF that is damaged, or breaks the format's rules for alpha or cropping"
    if kind := tiffs.unreadable_kind(tiffs.first_tags(file)):
        return kind
    return "not an image in an accepted format, or its header is damaged"


def _with_end_marker(file: bytes) -> Image.Image | None:
    """Decodes a JPEG that lacks only its end marker; None if pixels are missing too. libjpeg makes
    up lost pixels, so the file is complete only if junk before the marker changes nothing."""
    ends = (END_OF_JPEG, b"\xa5\x5a" * 32 + END_OF_JPEG)
    plain, padded = (Image.open(BytesIO(file + end), formats=["JPEG"]) for end in ends)
    with suppress(OSError):
        if plain.tobytes() == padded.tobytes():
            return plain
    return None


def _avif_crop(image: Image.Image, file: bytes) -> tuple[int, int, int, int] | None:
    """The crop box of an AVIF's clean aperture, which Pillow does not apply. The file stores its
    size and offset as fractions."""
    if image.format != "AVIF":
        return None
    start = file.find(CLEAN_APERTURE, 0, file.find(b"ipma"))
    if start < 0:
        return None
    numbers = struct.unpack_from(">IIIIiIiI", file, start + len(CLEAN_APERTURE))
    width, height, right, down = map(Fraction, numbers[::2], numbers[1::2])
    left, top = (image.width - width) / 2 + right, (image.height - height) / 2 + down
    if not (0 <= left <= image.width - width and 0 <= top <= image.height - height):
        return None
    return int(left), int(top), int(left) + max(1, int(width)), int(top) + max(1, int(height))


def _orientation(image: Image.Image, file: bytes) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        if image.format == "PNG" and "exif" not in image.info and (exif := _late_png_exif(file)):
            image.info["exif"] = exif
        # The base class's method: the PNG plugin's own would decode the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return 1  # viewers show a picture whose metadata is damaged, so we do too
    return int(orientation) if orientation in UPRIGHT else 1


def _late_png_exif(file: bytes) -> bytes | None:
    """Finds an eXIf chunk after the pixel data, which Pillow reads only when it decodes them."""
    position = 8
    while position + 8 <= len(file):
        length, kind = struct.unpack_from(">I4s", file, position)
        if kind == b"eXIf":
            return file[position + 8 : position + 8 + length]
        position += length + 12
    return None
