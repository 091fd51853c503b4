"""Seeded pictures and clips, as data URLs."""

import base64
import mimetypes
import random
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import TypeAlias

from PIL import Image, ImageDraw

Size: TypeAlias = tuple[int, int]

CLIP_SECONDS, CLIP_FPS = 4, 10
SYLLABLES = ("ba", "con", "de", "fi", "ga", "lo", "men", "nu", "or", "pre", "ta", "ver", " ", " ")


@lru_cache(maxsize=64)
def photo(seed: str, size: Size) -> str:
    return _url(_scene(seed, size), "JPEG")


def noise(seed: str, size: Size) -> str:
    """Random pixels, which compress worst and so make the largest requests."""
    pixels = random.Random(seed).randbytes(size[0] * size[1] * 3)
    return _url(Image.frombytes("RGB", size, pixels), "JPEG")


def page(seed: str, size: Size) -> str:
    return _url(_writing(seed, size), "JPEG")


def screenshot(seed: str, size: Size, step: int) -> str:
    """A screen of text, of which only the lower right corner changes from step to step."""
    width, height = size
    image = _writing(seed, size)
    corner = _scene(f"{seed} {step}", (width // 10 + 1, height // 10 + 1))
    image.paste(corner, (width - corner.width, height - corner.height))
    return _url(image, "PNG")


def clip(seed: str, size: Size) -> str:
    """A pan across a scene."""
    import av

    width, height = (side + side % 2 for side in size)  # H.264 needs even sides
    scene, file = _scene(seed, (2 * width, height)), BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", CLIP_FPS, {"preset": "ultrafast", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for index in range(count := CLIP_SECONDS * CLIP_FPS):
            left = width * index // count
            frame = av.VideoFrame.from_image(scene.crop((left, 0, left + width, height)))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return _data_url(file.getvalue(), "video/mp4")


def from_file(path: Path) -> str:
    return _data_url(path.read_bytes(), mimetypes.guess_type(path)[0] or "image/jpeg")


def _scene(seed: str, size: Size) -> Image.Image:
    """Soft colour with a few edges, so that it compresses as a photo does."""
    rng = random.Random(seed)
    image = Image.frombytes("RGB", (24, 18), rng.randbytes(24 * 18 * 3))
    image = image.resize(size, Image.Resampling.BICUBIC)
    for _ in range(12):
        left, top = (rng.randrange(side) for side in size)
        width, height = (rng.randint(0, side // 4) for side in size)
        box = (left, top, left + width, top + height)
        ImageDraw.Draw(image).ellipse(box, fill=tuple(rng.randbytes(3)))
    return image


def _writing(seed: str, size: Size) -> Image.Image:
    """Text from edge to edge, since blank tiles would all be one cache entry."""
    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for top in range(0, size[1], 36):
        draw.text((4, top), "".join(rng.choices(SYLLABLES, k=size[0] // 16)), "black", font_size=20)
    return image


def _url(image: Image.Image, format: str) -> str:
    image.save(file := BytesIO(), format, quality=85, compress_level=3)
    return _data_url(file.getvalue(), f"image/{format.lower()}")


def _data_url(file: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"
