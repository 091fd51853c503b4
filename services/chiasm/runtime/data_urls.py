"""The base64 of data: URLs, in the spellings that clients really send."""

import binascii
import re
from urllib.parse import unquote_to_bytes

import pybase64

from chiasm.runtime.errors import InvalidRequest

URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def from_base64(payload: bytes | memoryview) -> bytes:
    """Decodes strictly first, which is fast and copies nothing, and only then tries repairs."""
    try:
        return pybase64.b64decode(payload, validate=True)
    except binascii.Error:
        pass
    try:
        return pybase64.b64decode(_standard_base64(bytes(payload)), validate=True)
    except binascii.Error:
        raise invalid_data_url("its base64 is cut short or holds a stray character") from None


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


def invalid_data_url(problem: str) -> InvalidRequest:
    return InvalidRequest(f"The data URL is not valid: {problem}.", code="invalid_media_url")
