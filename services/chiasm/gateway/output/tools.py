"""Splits tool calls from an answer."""

import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from chiasm.gateway.output.markers import MarkerScanner
from chiasm.gateway.output.xml_arguments import XmlArguments
from chiasm.gateway.result import ToolCall
from chiasm.models.markup import ToolFormat

State = Literal["content", "between", "label", "arguments"]


def new_call_id() -> str:
    """It is random, since the model's own numbers repeat when a client trims its history."""
    return f"call_{uuid.uuid4().hex[:24]}"


class ToolCallSplitter:
    def __init__(
        self, markup: ToolFormat, *, sound_json: bool, schemas: Mapping[str, Any] | None = None
    ) -> None:
        """Set `sound_json` if a grammar constrains the arguments. Their quotes then pair up, so a
        marker between two is data. Without a grammar, a stray quote would swallow later calls."""
        self._markup = markup
        self._sound_json = sound_json
        # For each state, the markers that end it and the state that each leads to.
        self._after: dict[State, dict[str, State]] = {
            "content": {markup.section_begin: "between", markup.call_begin: "label"},
            "between": {markup.call_begin: "label", markup.section_end: "content"},
            "label": {markup.arguments_begin: "arguments", markup.call_end: "between"},
            "arguments": {markup.call_end: "between", markup.section_end: "content"},
        }
        self._schemas = schemas or {}
        self._xml: XmlArguments | None = None
        self._label = ""
        self._has_arguments = False
        self._in_string = self._escaped = False
        self.num_calls = 0
        self._enter("content")

    @property
    def in_string(self) -> bool:
        """Whether the text so far ends inside a string of a call's arguments."""
        return self._in_string

    def split(self, text: str) -> Iterator[str | ToolCall]:
        """Yields content, and pieces of calls, in order."""
        while text:
            free, marker, text = self._scanner.scan(text)
            yield from self._take(free)
            if marker and self._in_string:
                yield from self._take(marker[0])
                text = marker[1:] + text
            elif marker:
                yield from self._leave(self._after[self._state][marker])

    def flush(self, *, cut_off: bool) -> Iterator[str | ToolCall]:
        yield from self._take(self._scanner.flush())
        if self._state == "arguments" and not cut_off:
            yield from self._leave("content")

    def _take(self, text: str) -> Iterator[str | ToolCall]:
        if self._state == "label":
            self._label += text
        elif self._state == "content" and text:
            yield text
        elif self._state == "arguments" and self._xml:
            if converted := self._xml.convert(text):
                yield ToolCall(self.num_calls - 1, converted)
            self._in_string = self._sound_json and self._xml.in_value
        elif self._state == "arguments":
            if not self._has_arguments:
                text = text.lstrip()
            if not text:
                return
            self._has_arguments = True
            if self._sound_json:
                self._follow_strings(text)
            yield ToolCall(self.num_calls - 1, text)

    def _leave(self, following: State) -> Iterator[ToolCall]:
        if self._state == "label":
            name = self._markup.name_in(self._label)
            yield ToolCall(self.num_calls, id=new_call_id(), name=name)
            if self._markup.xml_arguments:
                self._xml = XmlArguments(self._schemas.get(name, {}))
            self.num_calls += 1
            self._label, self._has_arguments = "", False
        call_ends = self._state in ("label", "arguments") and following != "arguments"
        if call_ends and not self._has_arguments:
            yield ToolCall(self.num_calls - 1, self._xml.close() if self._xml else "{}")
        self._enter(following)

    def _enter(self, state: State) -> None:
        self._state = state
        self._scanner = MarkerScanner(self._after[state])

    def _follow_strings(self, text: str) -> None:
        for character in text:
            if self._escaped:
                self._escaped = False
            elif character == "\\":
                self._escaped = True
            elif character == '"':
                self._in_string = not self._in_string
