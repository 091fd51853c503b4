"""Keys follow content, and everything else that could change an embedding."""

from blake3 import blake3

from chiasm.units import UnitShape

# Part of every fingerprint and Redis key. Raise it when an entry's format changes, or when the
# same file or pixels would give another result.
FORMAT_VERSION = 1


def digest(*fields: str | bytes | bytearray | memoryview) -> bytes:
    """BLAKE3 over length-prefixed fields, so that no two lists of fields collide."""
    hasher = blake3()
    for field in fields:
        data = memoryview(field.encode() if isinstance(field, str) else field).cast("B")
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()


def fingerprint(vision_weights_id: str, dtype: str, config_id: str) -> str:
    return digest("fingerprint", str(FORMAT_VERSION), vision_weights_id, dtype, config_id).hex()


def unit_key(fingerprint: str, salt: str, shape: UnitShape, pixels: memoryview) -> bytes:
    size = f"{shape.frames}x{shape.height}x{shape.width}:{shape.num_rows}"
    return digest("unit", fingerprint, salt, size, pixels)


def source_key(fingerprint: str, salt: str, options: str, file: bytes) -> bytes:
    return digest("source", fingerprint, salt, options, file)
