"""Finds marker strings in text that arrives in pieces."""

from collections.abc import Iterable


class MarkerScanner:
    """Finds the marker that ends first, so the result does not depend on where the text was cut."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self._held = ""

    def scan(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text that is free of markers, the marker after it, and the unscanned rest.

        An ending that may be the start of a marker is held back until more text decides it.
        """
        if not self._markers:
            return text, None, ""
        text, self._held = self._held + text, ""
        found = [(at + len(m), at) for m in self._markers if (at := text.find(m)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        free = min(_start_of_prefix(text, marker) for marker in self._markers)
        self._held = text[free:]
        return text[:free], None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_prefix(text: str, marker: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `marker`, or len(text)."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
