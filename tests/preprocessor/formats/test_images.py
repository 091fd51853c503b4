"""Every form of a picture gives the clean form's pixels."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms
from PIL import ImageFile as PillowFile

from chiasm.preprocessor.formats.images import ImageFile
from chiasm.runtime.errors import InvalidRequest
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


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_stands_for_its_first_frame(format):
    later = {"save_all": True, "append_images": [noise(CLEAN.size, 1)]} | LOSSLESS.get(format, {})
    assert_shows(file_of(CLEAN, format, **later), CLEAN, 10 * (format in LOSSY))


@pytest.mark.parametrize("format", ["EPS", "PPM", "PCX", "ICO", "TGA", "JPEG2000", "PDF"])
def test_no_other_decoder_is_reachable(format):
    with pytest.raises(InvalidRequest, match="Send JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC"):
        ImageFile(file_of(CLEAN, format), 10**6)


RAMP = np.tile(np.arange(256), (64, 1))


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("<f4", 0, 1.02),
        ("<f4", 0, 300),
        ("<f4", 0, 1e-4),
        ("<f4", -1000, 3000),
        ("<i4", 0, 700),
        ("<u2", 0, 4095),
    ],
)
def test_numbers_of_any_range_fill_the_scale(dtype, black, white):
    values = (black + RAMP / 255 * (white - black)).astype(dtype)
    if dtype == "<f4":
        values[0, :4] = [np.nan, np.inf, -3.4e38, white * 1000]
    assert_shows(file_of(Image.fromarray(values), "TIFF"), RAMP, 1)


def test_signed_bytes():
    stored = Image.fromarray((RAMP - 128).astype(np.int8).view(np.uint8))
    assert_shows(file_of(stored, "TIFF", tiffinfo={ExifTags.Base.SampleFormat: 2}), RAMP)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_a_colour_profile_is_applied(format):
    """sRGB's profile under another name, with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    stored, options = Image.fromarray(np.asarray(CLEAN)[..., ::-1]), {"subsampling": 0}
    assert_shows(file_of(stored, format, icc_profile=profile, **options), CLEAN, 5)
    assert_shows(file_of(CLEAN, format, icc_profile=b"damaged", **options), CLEAN, 5)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(progressive):
    file = file_of(CLEAN, "JPEG", progressive=progressive)
    assert_shows(file[:-2], pixels(file))
    with pytest.raises(OSError, match="truncated"):
        pixels(file[:-100])


def test_a_fax_is_not_squashed_and_a_thumbnail_is_not_a_page():
    assert ImageFile(file_of(CLEAN, "TIFF", dpi=(204, 102)), 10**6).size == (96, 128)
    thumbnail = CLEAN.resize((24, 16))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    file = file_of(CLEAN, "TIFF", save_all=True, append_images=[thumbnail, CLEAN.copy()])
    assert ImageFile(file, 10**6).num_pages == 2


def test_an_avifs_crop_is_applied():
    """libavif writes no crop, so one takes the place of a colour profile of the same length."""
    file = file_of(CLEAN, "AVIF", quality=95, icc_profile=b"x" * 28)
    crop = b"clap" + struct.pack(">8i", 48, 1, 32, 1, -24, 1, 16, 1)
    start = file.index(b"ipma")
    file = file.replace(b"colrprof" + b"x" * 28, crop)
    # A crop must be marked as essential. It is the item's fourth property.
    file = file[:start] + file[start:].replace(b"\x83\x04", b"\x83\x84", 1)
    assert_shows(file, CLEAN.crop((0, 32, 48, 64)), 10)


def test_sound_files_that_cannot_be_read_say_why():
    floats = BytesIO()
    tifffile.imwrite(floats, np.zeros((8, 8, 3), np.float32), photometric="rgb")
    entry = struct.pack("<HHI", ExifTags.Base.Compression, 3, 1)
    webp = file_of(CLEAN, "TIFF").replace(entry + b"\1\0", entry + struct.pack("<H", 50001))
    bitmap = file_of(CLEAN, "BMP")
    for file, words in [
        (floats.getvalue(), "floating-point colour"),
        (webp, "compressed with webp"),
        (bitmap[:30] + b"\4" + bitmap[31:], "Unsupported BMP compression"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            pixels(file)


@pytest.mark.parametrize(
    ("colours", "ground"),
    [(["black"], 255), (["red", "navy"], 255), (["white"], 0), (["white", "black"], 128)],
)
def test_a_drawing_on_nothing_gets_a_ground_that_shows_it(colours, ground):
    image = Image.new("RGBA", (96, 64))
    for index, colour in enumerate(colours):
        image.paste(colour, (10 + 40 * index, 10, 30 + 40 * index, 50))
    assert pixels(file_of(image, "PNG"))[0, 0].tolist() == [ground] * 3


def test_white_within_a_dark_outline_stays_on_white():
    image = Image.new("RGBA", (96, 64))
    image.paste("black", (10, 10, 80, 50))
    image.paste("white", (12, 12, 78, 48))
    assert pixels(file_of(image, "PNG"))[0, 0].tolist() == [255] * 3
