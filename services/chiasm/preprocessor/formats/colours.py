"""A decoded image of any mode, as 8-bit sRGB with nothing transparent."""

from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

SRGB = ImageCms.createProfile("sRGB")
SIGNED = 2  # the value of a TIFF's SampleFormat tag for signed integers
USUAL_WHITES = (1, 255, 65535)
SENSOR_WHITES = (255, 1023, 4095)  # cameras write 8, 10 or 12 bits into 16 and do not say so
OUTLIER_PERCENT = 0.1  # a few hot pixels must not darken all the others
NO_DATA = 1e30  # GIS rasters mark missing data with the largest float
SAMPLED_SIDE = 1024
NEARLY_WHITE, HIDDEN_SHARE = 225, 1 / 4  # of an outline
DARK, DARK_SHARE = 96, 1 / 100  # of a drawing


def to_rgb(image: Image.Image) -> Image.Image:
    profile, tags = image.info.get("icc_profile"), getattr(image, "tag_v2", {})
    if image.mode == "L" and tags.get(ExifTags.Base.SampleFormat) == (SIGNED,):
        image = Image.fromarray(np.asarray(image).view(np.int8).astype(np.int32))
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image, tags.get(ExifTags.Base.BitsPerSample, (16,))[0])
    if image.has_transparency_data:
        overlay = image.convert("RGBA")
        image = Image.new("RGB", image.size, _background(overlay))
        image.paste(overlay, mask=overlay)
    if profile:
        image = _to_srgb(image, profile)
    return image if image.mode == "RGB" else image.convert("RGB")


def _background(overlay: Image.Image) -> str:
    """White, unless that would hide a drawing's outline. Grey then shows dark parts too."""
    step = max(1, max(overlay.size) // SAMPLED_SIDE)
    sample = overlay.resize(
        [max(1, side // step) for side in overlay.size], Image.Resampling.NEAREST
    )
    pixels = np.asarray(sample)
    drawn = pixels[..., 3] > pixels[..., 3].max() // 2
    around = np.pad(drawn, 1, constant_values=True)
    inside = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
    outline = pixels[drawn & ~inside, :3]
    if not len(outline) or (outline.min(axis=1) > NEARLY_WHITE).mean() < HIDDEN_SHARE:
        return "white"
    return "grey" if (pixels[drawn, :3].max(axis=1) < DARK).mean() > DARK_SHARE else "black"


def _to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Converts to sRGB. Like viewers, it ignores a damaged or mismatched profile."""
    with suppress(OSError, TypeError, ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(BytesIO(icc_profile))
        if "srgb" not in (profile.profile.profile_description or "").lower():
            plain = image.convert("RGB") if image.mode == "P" else image
            return ImageCms.profileToProfile(plain, profile, SRGB, outputMode="RGB") or image
    return image


def _to_eight_bits(image: Image.Image, bits: int) -> Image.Image:
    """Scales deep greyscale to 8 bits. Pillow's conversion clips at 255, which turns nearly all of
    such an image white."""
    values = np.asarray(image)
    levels = values.astype(np.float32)
    if image.mode.startswith("I;16"):
        peak = levels.max()
        black, white = 0.0, float(next((w for w in SENSOR_WHITES if peak <= w), 2**bits - 1))
    else:
        known = np.abs(levels) < NO_DATA
        black, white = _range_of(levels[known])
        levels[~known] = black
    levels -= black
    levels *= 255 / (white - black)
    grey = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _range_of(levels: NDArray[Any]) -> tuple[float, float]:
    """Black and white, for numbers that declare neither: a usual range if the picture fills a
    good part of it, and otherwise the picture's own."""
    if not levels.size:
        return 0, 1
    low, high = map(float, np.percentile(levels, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]))
    if low == high:  # a few marks on a plain ground
        low, high = float(levels.min()), float(levels.max())
    for white in USUAL_WHITES:
        if low >= 0 and high <= white and (high > white / 4 or low == high):
            return 0, white
    return (min(low, 0), high) if high > min(low, 0) else (low, 0)
