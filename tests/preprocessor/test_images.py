"""Every form of a picture gives the clean form's pixels."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL import ImageFile as PillowFile

from chiasm.errors import InvalidRequest
from chiasm.preprocessor.decoding.images import ImageFile
from tests.support.photos import file_of, noise

CLEAN = noise((96, 64))
LOSSLESS = {"PNG": {}, "BMP": {}, "TIFF": {}, "WEBP": {"lossless": True}}
LOSSY = {"JPEG": {"quality": 95}, "GIF": {}, "AVIF": {"quality": 95}, "HEIF": {"quality": 95}}
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def pixels(file):
    opened = ImageFile(file, 10**6)
    image = opened.decode()
    assert (image.mode, image.size) == ("RGB", opened.size)
    return np.asarray(image).astype(int)


def assert_shows(file, expected, tolerance=0):
    expected = np.asarray(expected)
    if expected.ndim == 2:
        expected = np.dstack([expected] * 3)
    assert np.abs(pixels(file) - expected).mean() <= tolerance


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif.tobytes()


@pytest.mark.parametrize("format", LOSSLESS | LOSSY)
def test_formats(format):
    assert_shows(
        file_of(CLEAN, format, **(LOSSLESS | LOSSY)[format]), CLEAN, 10 * (format in LOSSY)
    )


@pytest.mark.parametrize("value", STORED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientations(format, value):
    stored = Image.fromarray(STORED[value](np.asarray(CLEAN)))
    file = file_of(stored, format, exif=orientation(value), **(LOSSLESS | LOSSY)[format])
    assert_shows(file, CLEAN, 10 * (format in LOSSY))


def test_orientation_after_a_pngs_pixels_is_found_without_decoding_them(monkeypatch):
    file, chunk = (
        file_of(Image.fromarray(STORED[6](np.asarray(CLEAN)))),
        b"eXIf" + orientation(6)[6:],
    )
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    file = file[:-12] + chunk + file[-12:]
    assert_shows(file, CLEAN)
    monkeypatch.delattr(PillowFile.ImageFile, "load_prepare")
    assert ImageFile(file, 10**6).size == (96, 64)


@pytest.mark.parametrize("exif", [orientation(0), orientation(9), b"Exif\0\0garbage"])
def test_damaged_metadata_is_passed_over(exif):
    assert_shows(file_of(CLEAN, "JPEG", quality=95, exif=exif), CLEAN, 10)


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP")]
)
def test_alpha_is_composited_on_white(mode, format):
    image = CLEAN.convert(mode)
    alpha = np.resize(np.arange(256, dtype=np.uint8), (64, 96))
    opaque, share = np.asarray(image.convert("RGB")), alpha[..., None] / 255
    image.putalpha(Image.fromarray(alpha))
    assert_shows(
        file_of(image, format, **LOSSLESS[format]), (opaque * share + 255 * (1 - share)).round()
    )


@pytest.mark.parametrize(
    ("mode", "format"), [("P", "PNG"), ("P", "GIF"), ("RGB", "PNG"), ("L", "PNG")]
)
def test_a_colour_key_is_white(mode, format):
    image = CLEAN.quantize(8).convert(mode)
    key = image.getpixel((0, 0))
    hidden = (np.atleast_3d(np.asarray(image)) == key).all(-1, keepdims=True)
    expected = np.where(hidden, 255, np.asarray(image.convert("RGB")))
    assert_shows(file_of(image, format, transparency=key), expected)


def test_palette_one_bit_grey_and_cmyk():
    palette = CLEAN.quantize(16)
    assert_shows(file_of(palette), np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)])
    assert_shows(file_of(CLEAN.convert("1")), np.asarray(CLEAN.convert("1")) * 255)
    assert_shows(file_of(CLEAN.convert("L")), CLEAN.convert("L"))
    inks = np.dstack([255 - np.asarray(CLEAN), np.zeros((64, 96), np.uint8)])
    cmyk = Image.frombytes("CMYK", CLEAN.size, inks.tobytes())
    assert_shows(file_of(cmyk, "JPEG", quality=95), CLEAN, 10)
    assert_shows(file_of(cmyk, "TIFF"), CLEAN)


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "TIFF"),
        (">u2", 65535, "TIFF"),
        ("<i4", 65535, "TIFF"),
        ("<f4", 1, "TIFF"),
    ],
)
def test_deep_greyscale_keeps_all_256_levels(dtype, white, format):
    levels = np.arange(256).reshape(16, 16)
    assert_shows(file_of(Image.fromarray((levels * white / 255).astype(dtype)), format), levels)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_stands_for_its_first_frame(format):
    later = {"save_all": True, "append_images": [noise(CLEAN.size, 1)]} | LOSSLESS.get(format, {})
    assert_shows(file_of(CLEAN, format, **later), CLEAN, 10 * (format in LOSSY))


@pytest.mark.parametrize("format", ["EPS", "PPM", "PCX", "ICO", "TGA", "JPEG2000", "PDF"])
def test_no_other_decoder_is_reachable(format):
    with pytest.raises(InvalidRequest, match="Send JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC"):
        ImageFile(file_of(CLEAN, format), 10**6)
