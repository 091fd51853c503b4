"""Builds long strings in steps. A copy holds the GIL, so copying a file's 60 MB of base64 at once
would pause every stream."""

import secrets
from collections.abc import Iterable

STEP_CHARS = 256 * 1024
BLOCK_BYTES = 2048
QUOTE, BACKSLASH = b'"\\'
LONGEST_ESCAPE = len(rb"\u0000")


def joined(pieces: Iterable[str | memoryview]) -> str:
    """Like "".join, but copies STEP_CHARS at a time. A memoryview must hold ASCII."""
    text = ""
    for piece in pieces:
        for start in range(0, len(piece), STEP_CHARS):
            step = piece[start : start + STEP_CHARS]
            # CPython grows the string in place, so this copies only the step.
            text += step if isinstance(step, str) else str(step, "ascii")
    return text


def _is_plain(block: bytes | bytearray) -> bool:
    """Whether the block, inside a string, would stand for itself."""
    return block.isascii() and QUOTE not in block and BACKSLASH not in block


class ElidedJson:
    """A JSON body with a short placeholder for each long run of plain text, such as base64, so that
    it parses quickly. A run outside a string makes the result invalid JSON."""

    def __init__(self, body: bytes | bytearray) -> None:
        self._view, self._runs = memoryview(body), list[slice]()
        self._mark = f"<{secrets.token_hex(16)}:"
        kept, in_run = [], False
        if 0 in body[:4]:  # JSON in UTF-16 or UTF-32, whose bytes only look like ASCII
            self.json = body
            return
        for start in range(0, len(body), BLOCK_BYTES):
            block, end = body[start : start + BLOCK_BYTES], start + BLOCK_BYTES
            # A run must not begin inside an escape such as \u00e9.
            may_begin = in_run or b"\\" not in body[max(0, start - LONGEST_ESCAPE) : start]
            was_in_run = in_run
            in_run = may_begin and _is_plain(block)
            if not in_run:
                kept.append(bytes(block))
            elif was_in_run:
                self._runs[-1] = slice(self._runs[-1].start, end)
            else:
                kept.append(f"{self._mark}{len(self._runs)}>".encode())
                self._runs.append(slice(start, end))
        self.json = b"".join(kept) if self._runs else body

    def restore(self, text: str) -> str:
        """Puts the runs back into a string that was parsed from `json`."""
        if not self._runs or self._mark not in text:
            return text
        # A regular expression with the mark in it would be compiled and cached for every request.
        first, *marked = text.split(self._mark)
        pieces: list[str | memoryview] = [first]
        for part in marked:
            number, _, after = part.partition(">")
            pieces += [self._view[self._runs[int(number)]], after]
        return joined(pieces)
