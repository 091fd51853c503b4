"""Splits a thought from the answer. Markers are matched as text, since they can span tokens."""

from typing import Literal

from chiasm.gateway.output.markers import MarkerScanner
from chiasm.models.markup import ThoughtFormat


class ThoughtSplitter:
    """A thought counts only at the very start, so an answer may quote the markers."""

    def __init__(self, markup: ThoughtFormat, *, opened: bool, also_ends_at: str = "") -> None:
        """`opened`: the prompt has begun the thought. `also_ends_at` stays part of the answer."""
        self._markup = markup
        self._opened = opened
        self._end = MarkerScanner([markup.end, also_ends_at])
        self._start = ""
        self._state: Literal["starting", "thinking", "answering"] = "starting"
        self.has_thought = opened

    @property
    def answering(self) -> bool:
        return self._state == "answering"

    def split(self, text: str) -> tuple[str, str]:
        """Returns what is now known to be thought, and to be answer."""
        if self._state == "starting":
            self._start += text
            visible = self._start.lstrip()
            if visible.startswith(self._markup.begin):
                self.has_thought, text = True, visible.removeprefix(self._markup.begin)
            elif self._markup.begin.startswith(visible):
                return "", ""
            else:
                text = self._start
            self._state = "thinking" if self.has_thought else "answering"
        if self._state == "answering":
            return "", text
        thought, marker, rest = self._end.scan(text)
        if marker:
            self._state = "answering"
        return thought, rest if marker in (None, self._markup.end) else f"{marker}{rest}"

    def flush(self) -> tuple[str, str]:
        if self._state != "starting":
            return self._end.flush(), ""
        return (self._start, "") if self._opened else ("", self._start)
