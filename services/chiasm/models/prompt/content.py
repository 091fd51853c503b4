"""Gives a message's content to a template in the form that it takes: a string, or parts.

Templates do not say which, so each is tried as it is loaded.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from chiasm.runtime.errors import InvalidRequest

Message: TypeAlias = Mapping[str, Any]
Part: TypeAlias = Mapping[str, str]
Render: TypeAlias = Callable[[Sequence[Message], Mapping[str, Any]], str]


def text_turn(role: str, text: str) -> Message:
    return {"role": role, "content": [_text(text)]}


def user_turn(*parts: str | Part) -> Message:
    return {"role": "user", "content": [_text(p) if isinstance(p, str) else p for p in parts]}


class ContentForm:
    def __init__(
        self, run: Render, placeholder: str, markers: Mapping[str, str], hoisted: Collection[str]
    ) -> None:
        """`markers` has what the template may write for each kind of media. The `hoisted` kinds
        have none: their processor puts them before the whole prompt."""
        self._run, self._placeholder, self._hoisted = run, placeholder, hoisted
        word = secrets.token_hex(8)
        self._takes_strings = word in self._try({"role": "user", "content": word})
        with_parts = self._try(user_turn(word))
        self._takes_parts = word in with_parts and repr(word) not in with_parts
        # For the other kinds, the placeholder goes in as text.
        self._written = {
            kind: marker
            for kind, marker in markers.items()
            if self._takes_parts and self._try(user_turn({"type": kind}, word)).count(marker) == 1
        }
        longest_first = sorted(self._written.values(), key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, [*longest_first, placeholder])))

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        kinds = [p["type"] for m in messages for p in m["content"] if p["type"] != "text"]
        text = self._run([{**m, "content": self._content(m)} for m in messages], variables)
        text = self._placeholder * sum(kind in self._hoisted for kind in kinds) + text
        expected = [self._written.get(kind, self._placeholder) for kind in kinds]
        found = self._marker.findall(text)
        if found != expected and sorted(found) == sorted(expected):
            raise InvalidRequest(
                "This model's chat template reorders media by kind. Send each kind in a message "
                "of its own.",
                "messages",
            )
        return self._marker.sub(self._placeholder, text)

    def _try(self, message: Message) -> str:
        try:
            return self._run([message], {})
        except InvalidRequest:
            return ""

    def _content(self, message: Message) -> str | list[Part]:
        parts = [
            part if part["type"] in ("text", *self._written) else _text(self._placeholder)
            for part in message["content"]
            if part["type"] not in self._hoisted
        ]
        texts = [part["text"] for part in parts if part["type"] == "text"]
        if not self._takes_parts:
            return _on_lines(texts)
        # Many templates take parts only from the user.
        is_plain = len(texts) == len(parts) and (message["role"] != "user" or len(parts) == 1)
        return "".join(texts) if is_plain and self._takes_strings else parts


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _on_lines(texts: Sequence[str]) -> str:
    """Joins parts by line breaks, as vLLM does, unless white space already parts them."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)
