"""Names a data: URL's file by its hash, so that it goes to a preprocessor only if it is new.

An agent sends all its screenshots at every turn, and hashing them costs less than passing them on.
"""

import binascii
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pybase64
from blake3 import blake3

from chiasm.wire.rpc.streams import CHUNK_BYTES

# video/jpeg is a list of frames, not a file.
HEADER = re.compile(r"data:(?!video/jpeg)[a-z0-9/.+-]{0,99};base64,")
STEP_CHARS = CHUNK_BYTES // 3 * 4


@dataclass(frozen=True)
class DataFile:
    url: str
    hash: bytes
    num_bytes: int

    def chunks(self) -> Iterator[bytes]:
        return _decoded(self.url)


def data_file(url: str) -> DataFile | None:
    """None unless the URL holds plain base64. A preprocessor repairs or refuses other spellings."""
    if not (HEADER.match(url) and url.isascii()):
        return None
    hasher, num_bytes = blake3(), 0
    try:
        for chunk in _decoded(url):
            if num_bytes % 3:  # there was padding before the end
                return None
            hasher.update(chunk)
            num_bytes += len(chunk)
    except binascii.Error:
        return None
    return DataFile(url, hasher.digest(), num_bytes)


def _decoded(url: str) -> Iterator[bytes]:
    """In steps, since a copy of a large URL would hold the GIL and pause every stream."""
    for start in range(url.index(",") + 1, len(url), STEP_CHARS):
        yield pybase64.b64decode(url[start : start + STEP_CHARS], validate=True)
