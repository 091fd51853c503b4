"""An image file, as upright 8-bit RGB on white."""

import struct
from io import BytesIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from chiasm.errors import InvalidRequest
from chiasm.models.media import Size

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
ACCEPTED = "JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC"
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

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, decode_threads=1)
Image.MAX_IMAGE_PIXELS = None  # ImageFile applies the configured limit
# Keeps up to six freed blocks of 16 MiB, or each resize would fault its output in anew.
Image.core.set_blocks_max(6)  # type: ignore[attr-defined]


class ImageFile:
    """Opening reads the header only. An animation stands for its first frame."""

    def __init__(self, file: bytes, max_pixels: int) -> None:
        try:
            self._image = Image.open(BytesIO(file), formats=FORMATS)
        except UnidentifiedImageError:
            raise InvalidRequest(
                f"The file is {_what_it_is(file)}. Send {ACCEPTED}.", code="invalid_image"
            ) from None
        width, height = self._image.size
        check_pixels((width, height), max_pixels)
        self._orientation = _orientation(self._image, file)
        self.size: Size = (height, width) if self._orientation >= 5 else (width, height)

    def decode(self) -> Image.Image:
        self._image.load()
        image = _to_rgb(self._image)
        if self._orientation in UPRIGHT:
            image = image.transpose(UPRIGHT[self._orientation])
        if image.size != self.size:
            raise ValueError("its pixels are not the size that its header gives")
        return image


def check_pixels(size: Size, max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels or max(size) > MAX_SIDE:
        raise InvalidRequest(
            f"The picture is {width}x{height}; the limit is {max_pixels:,} pixels, "
            f"and {MAX_SIDE:,} on a side.",
            code="too_many_pixels",
        )


def _what_it_is(file: bytes) -> str:
    start = file[:512].lstrip().lower()
    if not file:
        return "empty"
    if start.startswith(b"%pdf"):
        return "a PDF, not an image"
    if start.startswith(b"<"):
        return "an SVG drawing" if b"<svg" in start else "an HTML or XML page, not an image"
    return "not an image in an accepted format, or its header is damaged"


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
    """An eXIf chunk may follow the pixel data."""
    position = 8
    while position + 8 <= len(file):
        length, kind = struct.unpack_from(">I4s", file, position)
        if kind == b"eXIf":
            return file[position + 8 : position + 8 + length]
        position += length + 12
    return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        overlay = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greyscale at 255, which turns nearly all of it white."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        white = 2**bits - 1
    else:  # these modes declare no range, so take the smallest usual one that holds the picture
        peak = float(levels.max())
        white = next((usual for usual in (1, 255, 65535) if peak <= usual), peak)
    levels *= 255 / white
    grey = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)
