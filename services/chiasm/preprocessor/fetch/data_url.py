"""data: URLs."""

import re
from urllib.parse import unquote_to_bytes

from chiasm.preprocessor.formats import frame_list
from chiasm.runtime.data_urls import from_base64, invalid_data_url

PREFIX = re.compile(rb"\s{0,64}data:", re.IGNORECASE)
HEADER = re.compile(rb"([^,]{0,1024}),")
FRAMES = re.compile(rb"video/jpeg", re.IGNORECASE)


def is_data_url(url: bytes | memoryview) -> bool:
    return PREFIX.match(url) is not None


def read_data_url(url: bytes | memoryview) -> bytes:
    """The URL's payload. Its media type is ignored, but for video/jpeg: a list of frames."""
    header = HEADER.match(url)
    if header is None:
        raise invalid_data_url("it has no comma before its data")
    payload = memoryview(url)[header.end() :]
    if not header[1].rstrip().lower().endswith(b"base64"):
        return unquote_to_bytes(bytes(payload))
    if not FRAMES.search(header[1]):
        return from_base64(payload)
    frames = bytes(payload).split(b",", frame_list.MAX_FRAMES)
    if len(frames) > frame_list.MAX_FRAMES:
        raise invalid_data_url(f"it lists more than {frame_list.MAX_FRAMES:,} frames")
    return frame_list.pack(map(from_base64, frames))
