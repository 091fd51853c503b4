"""Lark's terminals, which llguidance compiles to regular expressions."""

import json
from collections.abc import Iterable

from llguidance import regex_to_lark

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """A terminal for the pattern. As in JSON Schema, \\d and \\w match only ASCII."""
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else literal("")


def text_without(markers: Iterable[str]) -> str:
    either = " | ".join(map(literal, markers))
    return f"({ANY_TEXT} & ~({ANY_TEXT} ({either}) {ANY_TEXT}))" if either else ANY_TEXT
