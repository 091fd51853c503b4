"""One hash for every key and identity."""

from collections.abc import Iterable

from blake3 import blake3


def digest(*fields: str | bytes | bytearray | memoryview) -> bytes:
    """BLAKE3 over length-prefixed fields, so that no two lists of fields collide."""
    return _hasher(fields).digest()


def start_digest(*fields: str | bytes, last_field_bytes: int) -> blake3:
    """As `digest`, for a last field that the caller then adds piece by piece."""
    return _hasher(fields).update(last_field_bytes.to_bytes(8, "little"))


def _hasher(fields: Iterable[str | bytes | bytearray | memoryview]) -> blake3:
    hasher = blake3()
    for field in fields:
        data = memoryview(field.encode() if isinstance(field, str) else field).cast("B")
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher
