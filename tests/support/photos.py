"""Pictures, and the message parts that carry them."""

import base64
from io import BytesIO

import numpy as np
import pillow_heif
import skimage.data
from PIL import Image

pillow_heif.register_heif_opener()


def photo(name, size=None):
    """One of the photos that scikit-image ships: chelsea (a cat), astronaut, coffee, rocket."""
    image = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
    return image.resize(size) if size else image


def noise(size, seed=0):
    """Coloured blotches: every patch differs, and so does every orientation."""
    blotches = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def file_of(image, format="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(content, media_type="image/png"):
    file = content if isinstance(content, bytes) else file_of(content)
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def image_part(content, detail=None):
    url = content if isinstance(content, str) else data_url(content)
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def user(*parts, detail=None):
    """A user message of texts, images, and parts that are ready as they are."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        if hasattr(item, "part"):
            return item.part()
        return item if isinstance(item, dict) else image_part(item, detail)

    return {"role": "user", "content": [part(item) for item in parts]}
