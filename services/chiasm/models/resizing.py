"""The two ways to resize a picture: Pillow's exact pixels, or nearly those, far sooner."""

from typing import Literal, TypeAlias

from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image
from PIL.Image import Resampling

ResizerName: TypeAlias = Literal["fast", "pillow"]

SAME_FILTERS = {
    Resampling.BILINEAR: FilterType.bilinear,
    Resampling.BICUBIC: FilterType.catmull_rom,
    Resampling.LANCZOS: FilterType.lanczos3,
}
# Past this factor, each pixel's weight is too small for the fast resizer's 16-bit arithmetic.
MAX_FAST_SHRINK = 16


def resize(
    image: Image.Image, size: tuple[int, int], resample: Resampling, resizer: ResizerName
) -> Image.Image:
    """An RGB image at the given size. It is `image` itself if that has the size already."""
    if image.size == size:
        return image
    shrink = max(image.width / size[0], image.height / size[1])
    if resizer == "pillow" or resample not in SAME_FILTERS or shrink > MAX_FAST_SHRINK:
        return image.resize(size, resample)
    options = ResizeOptions(ResizeAlg.convolution(SAME_FILTERS[resample]))
    # One side at a time, in Pillow 13's order. Each pass clips to 0..255, so another order would
    # move values at sharp edges by up to 60 levels.
    lost_width, lost_height = image.width - size[0], image.height - size[1]
    height_first = lost_height > max(0, 2 * lost_width)
    halfway = (image.width, size[1]) if height_first else (size[0], image.height)
    for step in (halfway, size):
        if step != image.size:
            resized = Image.new("RGB", step, color=None)
            Resizer().resize_pil(image, resized, options)
            image = resized
    return image
