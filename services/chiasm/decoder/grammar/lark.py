"""A structural tag, as the Lark grammar that llguidance takes.

llguidance's lexer is greedy and never goes back. So free text and the marker that ends it must be
one terminal, and so must other neighbours that are plain patterns.
"""

import json
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

from llguidance import LLMatcher, LLTokenizer

from chiasm.decoder.grammar.schemas import enforceable, first_line, json_rule, strict_refusal
from chiasm.decoder.grammar.terminals import literal, regex, text_without
from chiasm.decoder.grammar.walk import SchemaError
from chiasm.decoder.grammar.xml_arguments import XmlArguments
from chiasm.runtime.errors import InvalidRequest

Format: TypeAlias = dict[str, Any]

# With no_forcing, the model chooses how fixed text is split into tokens, as it did in training.
OPTIONS = '%llguidance {"no_forcing": true}'
REPEATS = {"optional": "?", "star": "*", "plus": "+"}
PLAIN = ("const_string", "regex")
BYTES = LLTokenizer("byte")


@dataclass(frozen=True)
class Grammar:
    lark: str
    unenforced: tuple[str, ...] = ()  # keywords not enforced: a request field, then a JSON pointer


def translate(tag: str) -> Grammar:
    """Translates a structural tag to Lark. Raises InvalidRequest.

    A huge schema can crash or stall the process, so services call this through Translator.
    """
    writer = _Writer()
    try:
        start = writer.rule(json.loads(tag)["format"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise refusal(f"The schema cannot be made into a grammar: {error!r:.200}") from None
    lark = "\n".join([OPTIONS, f"start: {start}", *writer.definitions])
    matcher = LLMatcher(BYTES, lark, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise refusal(f"The schema does not compile: {first_line(matcher.get_error())}")
    return Grammar(lark, tuple(writer.unenforced))


def refusal(problem: str, param: str | None = None) -> InvalidRequest:
    return InvalidRequest(f"{problem.rstrip('.')}.", param, "invalid_schema")


class _Writer:
    """Writes a format as a Lark rule, and collects the definitions that the rule refers to."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.unenforced: list[str] = []
        self._names: dict[str, str] = {}

    def rule(self, node: Format) -> str:
        match node["type"]:
            case "const_string" | "regex":
                return self._terminal(_plain(node))
            case "any_text":
                return self._terminal(text_without(node.get("excludes", ())))
            case "tag" if node["content"]["type"] == "any_text":
                inner = text_without([node["end"], *node["content"].get("excludes", ())])
                return self._terminal(f"{literal(node['begin'])} {inner} {literal(node['end'])}")
            case "json_schema":
                return self._schema(node)
            case "or":
                return f"({' | '.join(map(self.rule, node['elements']))})"
            case "sequence":
                return f"({self._sequence(node['elements'])})"
            case "optional" | "star" | "plus":
                return f"({self.rule(node['content'])}){REPEATS[node['type']]}"
        raise ValueError(f"there is no format {node['type']}")

    def _sequence(self, nodes: list[Format]) -> str:
        match nodes:
            case [
                {"type": "any_text", "excludes": [marker, *_]} as text,
                {"type": "optional", "content": calls},
            ]:
                free = text_without(text["excludes"])
                opened = self._terminal(f"{free} {literal(marker)}")
                return f"{self.rule(text)} | {opened} {self.rule(_after(marker, calls))}"
        if any(node["type"] == "any_text" for node in nodes[:-1]):
            raise ValueError("free text must come last, or end with a marker")
        steps: list[str] = []
        for is_plain, group in groupby(nodes, lambda node: node["type"] in PLAIN):
            if is_plain:
                steps.append(self._terminal(" ".join(map(_plain, group))))
            else:
                steps.extend(map(self.rule, group))
        return " ".join(steps)

    def _schema(self, node: Format) -> str:
        """Defines a rule for a JSON schema. Unenforced keywords are reported only if the node has a
        `param`, which names the schema's field in the request."""
        key = json.dumps(node)
        if key in self._names:
            return self._names[key]
        param, strict = node.get("param"), node.get("strict", False)
        try:
            found = enforceable(node["json_schema"], strict=strict)
            match node.get("style", "json"):
                case "json":
                    body = json_rule(found.schema)
                case "qwen_xml":
                    arguments = XmlArguments(found.schema, self._terminal)
                    body = arguments.rule()
                    if strict and arguments.left_out:
                        raise strict_refusal(arguments.left_out[0])
                    found.left_out += arguments.left_out
                case style:
                    raise ValueError(f"there is no style {style}")
        except SchemaError as error:
            raise refusal(f"{param or 'The schema'} {error}", param) from None
        if param:
            self.unenforced += [param + place for place in found.left_out]
        return self._define(key, "value", body)

    def _terminal(self, body: str) -> str:
        return self._names.get(body) or self._define(body, "TEXT", body)

    def _define(self, key: str, kind: str, body: str) -> str:
        name = self._names[key] = f"{kind}_{len(self._names)}"
        self.definitions.append(f"{name}: {body}")
        return name


def _plain(node: Format) -> str:
    return literal(node["value"]) if node["type"] == "const_string" else regex(node["pattern"])


def _after(marker: str, node: Format) -> Format:
    """The format without its leading marker. Every alternative must begin with that marker."""
    match node:
        case {"type": "const_string", "value": str(text)} if text.startswith(marker):
            return node | {"value": text.removeprefix(marker)}
        case {"type": "sequence", "elements": [first, *rest]}:
            return node | {"elements": [_after(marker, first), *rest]}
        case {"type": "or", "elements": options}:
            return node | {"elements": [_after(marker, option) for option in options]}
        case {"type": "plus", "content": content}:
            return {
                "type": "sequence",
                "elements": [_after(marker, content), node | {"type": "star"}],
            }
    raise ValueError(f"every call must begin with {marker}")
