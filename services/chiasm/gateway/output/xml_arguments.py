"""Turns <parameter=NAME>VALUE</parameter> arguments into JSON, as they arrive.

Strings are written bare, so only the tool's schema tells "7" from 7.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NoReturn

from chiasm.gateway.output.markers import MarkerScanner

BEGIN, END = "<parameter=", "</parameter>"
MARKERS = {"between": [BEGIN], "name": [">"], "value": [END, f"\n{END}"]}
# Qwen3.5's template writes earlier calls with Python's literals, so the model may use them too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
TYPES = {dict: "object", list: "array", bool: "boolean", type(None): "null", str: "string"}
ANY_TYPE = {*TYPES.values(), "number"}
# A string whose schema has one of these keywords is stripped of surrounding whitespace.
FIXED_FORMS = {"enum", "const", "format"}
MAX_ALTERNATIVES = 256


class XmlArguments:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        self._opened = False
        self._types: set[str] = set()
        self._padded = False
        self._enter("between")

    @property
    def in_value(self) -> bool:
        return self._state == "value"

    def convert(self, text: str) -> str:
        """Takes more text, and returns the JSON that is now certain. Plain strings stream at once;
        other values wait for their end."""
        pieces = []
        while text:
            free, marker, text = self._scanner.scan(text)
            pieces.append(self._take(free))
            if marker:
                pieces.append(self._advance())
        return "".join(pieces)

    def close(self) -> str:
        last = self._take(self._scanner.flush()) + self._advance() if self.in_value else ""
        return last + ("}" if self._opened else "{}")

    @property
    def _streams_value(self) -> bool:
        return self.in_value and self._types == {"string"} and not self._padded

    def _enter(self, state: Literal["between", "name", "value"]) -> None:
        self._state = state
        self._scanner = MarkerScanner(MARKERS[state])
        self._held: list[str] = []
        self._at_start = True

    def _take(self, text: str) -> str:
        if text and self._at_start:
            self._at_start, text = False, text.removeprefix("\n")
        if self._streams_value:
            return _quoted(text)[1:-1]
        if self._state != "between":
            self._held.append(text)
        return ""

    def _advance(self) -> str:
        text = "".join(self._held)
        if self._state == "between":
            self._enter("name")
            return ""
        if self._state == "value":
            ending = '"' if self._streams_value else self._typed(text)
            self._enter("between")
            return ending
        self._look_up(text.strip())
        self._enter("value")
        separator = ", " if self._opened else "{"
        self._opened = True
        quote = '"' if self._streams_value else ""
        return f"{separator}{_quoted(text.strip())}: {quote}"

    def _look_up(self, name: str) -> None:
        """Finds the types that the schema allows for this parameter."""
        objects = list(_alternatives(self._schema, self._schema))
        declared = [_member(schema.get("properties"), name) for schema in objects]
        if not any(declared):
            declared = [schema.get("additionalProperties") for schema in objects]
        choices = list(_alternatives({"anyOf": declared}, self._schema))
        self._types = {kind for choice in choices for kind in _types(choice)} or ANY_TYPE
        self._padded = any(FIXED_FORMS & choice.keys() for choice in choices)

    def _typed(self, text: str) -> str:
        """The value as JSON. One of a wrong type is passed on, for the client to refuse."""
        written = text.strip()
        if self._types != ANY_TYPE:
            written = PYTHON_WORDS.get(written, written)
        try:
            kind = _type_of(json.loads(written, parse_constant=_not_json))
        except (ValueError, RecursionError):
            kind = "string"
        if kind != "string" and (kind in self._types or "string" not in self._types):
            return written
        return _quoted(text.strip() if self._padded else text)


def _alternatives(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and those that it refers to or combines. References may form a loop."""
    waiting = [schema]
    for _ in range(MAX_ALTERNATIVES):
        if not waiting:
            return
        if not isinstance(found := waiting.pop(), Mapping):
            continue
        yield found
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(found.get(key), list):
                waiting += found[key]
        if isinstance(reference := found.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = _member(target, step)
            waiting.append(target)


def _types(schema: Mapping[str, Any]) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return set(map(_type_of, values))
    given = schema.get("type")
    names = [name for name in (given if isinstance(given, list) else [given]) if name]
    return {"number" if name == "integer" else str(name) for name in names}


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else None


def _type_of(value: Any) -> str:
    return TYPES.get(type(value), "number")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)
