"""A video that comes as a list of images, as in vLLM's data:video/jpeg;base64,A,B,C."""

from collections.abc import Iterable, Iterator, Sequence

from PIL.Image import Image

from chiasm.models.media import Clip
from chiasm.preprocessor.formats.images import ImageFile

MAGIC = b"chiasm frames\n"
LENGTH_BYTES = 8
MAX_FRAMES = 10_000
FPS = 1  # the rate that vLLM assumes for such a list


def pack(images: Iterable[bytes]) -> bytes:
    """Joins the images into one file, which is hashed and sent to a worker like any other."""
    return MAGIC + b"".join(len(image).to_bytes(LENGTH_BYTES) + image for image in images)


class FrameList:
    def __init__(self, file: bytes, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._images: list[memoryview] = []
        rest = memoryview(file)[len(MAGIC) :]
        while rest and len(self._images) < MAX_FRAMES:
            end = LENGTH_BYTES + int.from_bytes(rest[:LENGTH_BYTES])
            self._images.append(rest[LENGTH_BYTES:end])
            rest = rest[end:]
        self.clip = Clip(self._open(0).size, len(self._images), FPS)

    def frames(self, indices: Sequence[int]) -> Iterator[Image]:
        return (self._open(index).decode() for index in indices)

    def _open(self, index: int) -> ImageFile:
        return ImageFile(bytes(self._images[index]), self._max_pixels)
