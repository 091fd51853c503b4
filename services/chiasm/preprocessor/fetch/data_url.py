"""data: URLs, in the spellings that clients really send."""

import binascii
import re
from urllib.parse import unquote_to_bytes

import pybase64

from chiasm.preprocessor.formats import frame_list
from chiasm.runtime.errors import InvalidRequest

PREFIX = re.compile(rb"\s{0,64}data:", re.IGNORECASE)
HEADER = re.compile(rb"([^,]{0,1024}),")
FRAMES = re.compile(rb"video/jpeg", re.IGNORECASE)
URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: bytes | memoryview) -> bool:
    return PREFIX.match(url) is not None


def read_data_url(url: bytes | memoryview) -> bytes:
    """The URL's payload. Its media type is ignored, but for video/jpeg: a list of frames."""
    header = HEADER.match(url)
    if header is None:
        raise _invalid("it has no comma before its data")
    payload = memoryview(url)[header.end() :]
    if not header[1].rstrip().lower().endswith(b"base64"):
        return unquote_to_bytes(bytes(payload))
    if not FRAMES.search(header[1]):
        return _from_base64(payload)
    frames = bytes(payload).split(b",", frame_list.MAX_FRAMES)
    if len(frames) > frame_list.MAX_FRAMES:
        raise _invalid(f"it lists more than {frame_list.MAX_FRAMES:,} frames")
    return frame_list.pack(map(_from_base64, frames))


def _from_base64(payload: bytes | memoryview) -> bytes:
    """Decodes strictly first, which is fast and copies nothing, and only then tries repairs."""
    try:
        return pybase64.b64decode(payload, validate=True)
    except binascii.Error:
        pass
    try:
        return pybase64.b64decode(_standard_base64(bytes(payload)), validate=True)
    except binascii.Error:
        raise _invalid("its base64 is cut short or holds a stray character") from None


def _standard_base64(text: bytes) -> bytes:
    """Undoes percent escapes, line breaks, the URL-safe alphabet and missing padding."""
    for escape in (b"%2B", b"%2F", b"%3D", b"%0A", b"%0D"):
        character = unquote_to_bytes(escape)
        text = text.replace(escape, character).replace(escape.lower(), character)
    # A space inside a line stays, and is refused: it may be a "+" that a form encoder changed.
    if b" " in text or b"\t" in text:
        text = re.sub(rb"\n[ \t]+", b"", text.strip())
    text = text.translate(URL_SAFE_TO_STANDARD, b"\r\n").rstrip(b"=")
    return text + b"=" * (-len(text) % 4)


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"The data URL is not valid: {problem}.", code="invalid_media_url")
