"""Splits reasoning from the answer. Markers can span tokens, so text is matched."""

from typing import Literal

from chiasm.gateway.output.markers import MarkerScanner
from chiasm.models.markup import ReasoningFormat


class ReasoningSplitter:
    """Recognises reasoning only at the start of the output, so an answer may quote the markers."""

    def __init__(self, markup: ReasoningFormat, *, opened: bool, also_ends_at: str = "") -> None:
        """`opened` means that the prompt has begun the reasoning. `also_ends_at` is a second end
        marker, such as a tool call's opener, which stays part of the answer."""
        self._markup = markup
        self._opened = opened
        self._ends = [markup.end, f"\n{markup.end}"] if markup.on_own_lines else [markup.end]
        self._end = MarkerScanner([*self._ends, also_ends_at])
        self._after_marker = False
        self._start = ""
        self._state: Literal["starting", "thinking", "answering"] = "starting"
        self.has_reasoning = opened

    @property
    def answering(self) -> bool:
        return self._state == "answering" and not self._after_marker

    def split(self, text: str) -> tuple[str, str]:
        """Takes more text, and returns the reasoning and the answer that are now certain."""
        if self._state == "starting":
            self._start += text
            visible = self._start.lstrip()
            if visible.startswith(self._markup.begin):
                self.has_reasoning, text = True, visible.removeprefix(self._markup.begin)
                self._after_marker = self._markup.on_own_lines
            elif self._markup.begin.startswith(visible):
                return "", ""
            else:
                text = self._start
            self._state = "thinking" if self.has_reasoning else "answering"
        text = self._past_line_breaks(text)
        if self._state == "answering":
            return "", text
        reasoning, marker, rest = self._end.scan(text)
        if marker:
            self._state = "answering"
        if marker in self._ends:
            self._after_marker = self._markup.on_own_lines
            return reasoning, self._past_line_breaks(rest)
        return reasoning, f"{marker or ''}{rest}"

    def _past_line_breaks(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text

    def flush(self) -> tuple[str, str]:
        if self._state != "starting":
            return self._end.flush(), ""
        return (self._start, "") if self._opened else ("", self._start)
