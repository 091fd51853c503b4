"""A Lark grammar as a regular expression, which the decoder can enforce in a JSON string too."""

import json
import re
from functools import cache

MAX_CHARS, MAX_DEPTH = 128 * 1024, 64
# What begins a statement: a directive, or the name that it defines.
HEAD = re.compile(r"^[ \t]*(?:(%\w+)|[?!]?(\w+)(?:\.-?\d+)?[ \t]*:)", re.MULTILINE)
STRING = r'"(?:\\.|[^"\\\n])*"'
TOKEN = re.compile(
    r"(?P<blank>\s+|(?://|#).*|->\s*\w+)"
    rf"|(?P<first>{STRING})\s*\.\.\s*(?P<last>{STRING})"
    rf"|(?P<string>{STRING})(?P<any_case>i\b)?"
    r"|/(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[isx]*)"
    r"|~\s*(?P<least>\d+)(?:\s*\.\.\s*(?P<most>\d+))?"
    r"|(?P<name>\w+)|(?P<operator>[][()|*+?]|\{\d+(?:,\d*)?\})|(?P<other>.)"
)
BRACKETS = {"(": "(?:", "[": "(?:(?:", "]": ")?)"}
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "(?:[eE][+-]?[0-9]+)"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}{_EXPONENT}?)"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|[0-9]+)"}
COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "DECIMAL": _DECIMAL},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]"},
    **{"WORD": "[A-Za-z]+", "CNAME": "[A-Za-z_][A-Za-z0-9_]*"},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
    **{"WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+"},
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
}


def lark_pattern(grammar: str) -> str:
    """Raises ValueError with what is wrong, as a clause."""
    definitions, ignored = _statements(grammar)
    expanding: list[str] = []

    @cache
    def named(name: str) -> str:
        if name not in definitions:
            if name in COMMON:
                return COMMON[name]
            raise ValueError(f"it does not define {name[:40]}")
        if name in expanding or len(expanding) > MAX_DEPTH:
            raise ValueError(f"{name[:40]} contains itself; write that with * or +")
        expanding.append(name)
        pattern = expand(definitions[name], "" if name.isupper() else gap)
        expanding.pop()
        return pattern

    def expand(body: str, before_terminal: str) -> str:
        pattern = ""
        for token in TOKEN.finditer(body):
            if operator := token["operator"]:
                pattern += BRACKETS.get(operator, operator)
            elif token["least"]:
                pattern += f"{{{token['least']},{token['most'] or token['least']}}}"
            elif name := token["name"]:
                pattern += f"(?:{before_terminal * name.isupper()}(?:{named(name)}))"
            elif not token["blank"]:
                pattern += f"(?:{before_terminal}{_terminal(token)})"
            if len(pattern) > MAX_CHARS:
                raise ValueError("it is too large")
        return pattern

    gap = f"(?:{expand('|'.join(ignored), '')})*" if ignored else ""
    return f"(?:{named('start')}){gap}"


def _statements(grammar: str) -> tuple[dict[str, str], list[str]]:
    """The body of each definition, and of each %ignore."""
    definitions, ignored, pieces = {}, [], HEAD.split(grammar)
    for directive, name, body in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        if name:
            definitions[name] = body
        elif directive == "%ignore":
            ignored.append(f"{body}\n")
        elif directive != "%import" or not body.strip().startswith("common"):
            raise ValueError(f"{directive[:40]} is not supported, except to import from common")
        elif alias := re.search(r"(\w+)\s*->\s*(\w+)", body):
            definitions[alias[2]] = alias[1]
    return definitions, ignored


def _terminal(token: re.Match[str]) -> str:
    if token["other"]:
        raise ValueError(f"{token['other']!r} has no meaning where it stands")
    if token["regex"]:
        return f"(?{token['flags']}:{token['regex']})"
    if token["first"]:
        return f"[{_escaped(token['first'])}-{_escaped(token['last'])}]"
    return f"(?{token['any_case'] or ''}:{_escaped(token['string'])})"


def _escaped(quoted: str) -> str:
    text = json.loads(quoted, strict=False)
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)
