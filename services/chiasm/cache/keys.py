"""Keys follow content, and everything else that could change an embedding."""

from chiasm.runtime.digest import digest
from chiasm.wire.types import UnitShape

# Part of every Redis key. Raise it when an entry's format changes, or when the same file or
# pixels would give another result.
FORMAT_VERSION = 5


def unit_key(fingerprint: str, salt: str, shape: UnitShape, pixels: memoryview) -> bytes:
    size = f"{shape.frames}x{shape.height}x{shape.width}:{shape.num_rows}"
    return digest("unit", fingerprint, salt, size, shape.recipe, pixels)


def source_key(fingerprint: str, salt: str, options: str, file_hash: bytes) -> bytes:
    """By the file's hash, so that a known file need not be sent or read."""
    return digest("source", fingerprint, salt, options, file_hash)
