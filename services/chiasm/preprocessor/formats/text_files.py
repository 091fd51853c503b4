"""A file part that holds text, such as a CSV. The model reads that, and sees no picture."""

import codecs
import re

from chiasm.runtime.errors import InvalidRequest, TooLarge
from chiasm.wire.rpc.options import MAX_MESSAGE_BYTES

MAX_TEXT_BYTES = MAX_MESSAGE_BYTES // 2  # of a request, whose texts travel in one message
PEEK_BYTES = 2048
NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]|%PDF-")  # every image format has such a byte early


def is_text(file: bytes) -> bool:
    has_wide_mark = file.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return has_wide_mark or not NOT_TEXT.search(file, 0, PEEK_BYTES)


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_TEXT_BYTES:
        raise TooLarge(f"A request's text files may have at most {MAX_TEXT_BYTES:,} bytes.")


def read_text(file: bytes, pages: str) -> str:
    """The text, on lines of its own."""
    if pages:
        raise InvalidRequest("A text file has no pages.", code="invalid_pages")
    check_size(len(file))
    try:
        text = file.decode("utf-8-sig")
    except UnicodeError:
        problem = "The text file is not UTF-8; save it as that."
        raise InvalidRequest(problem, code="invalid_document") from None
    return "\n" + text.replace("\r\n", "\n").rstrip("\n") + "\n"
