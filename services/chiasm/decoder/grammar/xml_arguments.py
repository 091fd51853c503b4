"""The grammar of <parameter=NAME>VALUE</parameter>. Strings are bare; other values are JSON."""

import json
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from jsonschema import Draft202012Validator

from chiasm.decoder.grammar.schemas import json_rule, problem_with
from chiasm.decoder.grammar.terminals import ANY_TEXT, literal, regex, text_without
from chiasm.decoder.grammar.walk import Schema, is_pointer, parts, resolved

END = "</parameter>"
VALUE_END = literal(f"\n{END}\n")
VALUE_TEXT = text_without([END])
DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
HOST = r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?)*"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
CLOCK = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
# Patterns for unquoted strings. llguidance knows these formats only inside JSON strings.
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[tT]{TIME}",
    "duration": rf"P(\d+W|{CLOCK}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({CLOCK})?)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{HOST}",
    "hostname": HOST,
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# Keywords that cannot be enforced on the arguments object itself, where only the keys can be.
BEYOND_KEYS = ("allOf", "anyOf", "enum", "const", "minProperties", "maxProperties")
OTHER_TYPES = ["null", "boolean", "number", "array", "object"]


class XmlArguments:
    """Builds the rule for one tool's arguments. `root` must be enforceable as JSON, and `left_out`
    collects the keywords that cannot be enforced in this form."""

    def __init__(self, root: Schema, terminal: Callable[[str], str]) -> None:
        self._root = root
        self._terminal = terminal
        self.left_out: list[str] = []

    def rule(self) -> str:
        schema = resolved(self._root, self._root)
        self.left_out += [
            f"#/{key}" for key in (*BEYOND_KEYS, "patternProperties") if key in schema
        ]
        others = "patternProperties" in schema or schema.get("additionalProperties", True)
        required = schema.get("required", [])
        keys = schema.get("properties", {})
        keys = keys | {name: others for name in required if name not in keys}
        steps = [
            f"({literal(f'<parameter={name}>')} {value}){'' if name in required else '?'}"
            for name in keys
            if (value := self._value(keys[name], f"#/properties/{name}"))
        ]
        if value := self._value(others, "#/additionalProperties"):
            taken = f" & ~({' | '.join(map(literal, keys))})" if keys else ""
            name = self._terminal(f'"<parameter=" (/[^<>\\n]+/{taken}) ">"')
            steps.append(f"({name} {value})*")
        return " ".join(steps) or literal("")

    def _value(self, schema: Any, place: str) -> str:
        """The rule for a value, from the line break after its name to the one after END."""
        if schema is False:
            return ""
        if schema is True or not schema:
            return self._terminal(f'{VALUE_TEXT} {literal(END)} "\\n"')
        choices = []
        if texts := list(self._bare_texts(schema, place)):
            choices.append(self._terminal(f"(({' | '.join(texts)}) & {VALUE_TEXT}) {VALUE_END}"))
        as_json = json_rule(self._alone(schema))
        if not problem_with(as_json):  # it fails to compile if the schema allows only strings
            choices.append(f"{as_json} {VALUE_END}")
        return f'"\\n" ({" | ".join(choices)})' if choices else ""

    def _bare_texts(self, schema: Any, place: str, depth: int = 8) -> Iterator[str]:
        """Terminals for the strings that the schema accepts, and for null, also written bare."""
        schema = resolved(self._root, schema)
        if not isinstance(schema, dict) or not depth:
            if schema is True:
                yield ANY_TEXT
            return
        if combinators := schema.keys() & {"allOf", "anyOf", "oneOf"}:
            keyword = combinators.pop()  # any others stay in `beside`, for the recursive call
            beside = {key: value for key, value in schema.items() if key != keyword}
            options = [resolved(self._root, option) for option in schema[keyword]]
            options = [
                {} if option is True else option for option in options if option is not False
            ]
            if keyword == "allOf":
                options = [{key: value for option in options for key, value in option.items()}]
            for option in options:
                yield from self._bare_texts(beside | option, place, depth - 1)
            return
        kinds = schema.get("type", ["string", "null"])
        if "enum" in schema or "const" in schema:
            fits = Draft202012Validator(schema).is_valid
            for value in schema.get("enum", [schema.get("const")]):
                if isinstance(value, str | None) and fits(value):
                    yield literal("null" if value is None else value)
            return
        if "null" in kinds:
            yield literal("null")
        if "string" in kinds:
            yield self._bare_string(schema, place)

    def _bare_string(self, schema: Schema, place: str) -> str:
        shortest, longest = int(schema.get("minLength", 0)), schema.get("maxLength")
        terms = [regex(f"(?s:.{{{shortest},{'' if longest is None else int(longest)}}})")]
        if schema.get("pattern"):
            terms.append(_found_anywhere(schema["pattern"]))
        if schema.get("format") in FORMATS:
            terms.append(regex(FORMATS[schema["format"]]))
        elif "format" in schema:
            self.left_out.append(f"{place}/format")
        return f"({' & '.join(terms)})"

    def _alone(self, schema: Schema) -> Schema:
        """A self-contained schema for the values that `schema` accepts, except strings."""
        alone: Schema = {"allOf": [schema, {"type": OTHER_TYPES}]}
        if '"$ref"' not in json.dumps(schema):
            return alone
        root, alone = deepcopy((self._root, alone))
        moved = {id(p): p for start in (root, alone) for p, _ in parts(root, start)}
        for part in moved.values():
            if is_pointer(part.get("$ref")):
                part["$ref"] = "#/$defs/arguments" + part["$ref"][1:]
        return alone | {"$defs": {"arguments": root}}


def _found_anywhere(pattern: str) -> str:
    """A terminal for any text that contains a match, as JSON Schema's `pattern` means.

    ^ and $ compile only at the ends of a regex, so the first padding that compiles is right.
    """
    for before, after in [("(?s:.*)", "(?s:.*)"), ("", "(?s:.*)"), ("(?s:.*)", "")]:
        if not problem_with(terminal := regex(f"{before}({pattern}){after}")):
            return terminal
    return regex(pattern)
