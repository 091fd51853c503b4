"""Kimi's reasoning and tool calls, and the TypeScript in which Kimi-K2.5 has its tools declared."""

import json
from collections.abc import Mapping
from typing import Any

from chiasm.models.markup import ReasoningFormat, ToolFormat, Tools

INDENT = "  "
CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
IN_UNIONS = {"integer": "number", "object": "{}", "array": "Array<any>"}


def declare_tools(tools: Tools) -> dict[str, Any]:
    """The template's variables for the tools. Without tools_ts_str it declares them as JSON, as the
    authors' tokenizer does for a schema that it cannot write as TypeScript."""
    tools = json.loads(json.dumps(tools, sort_keys=True))
    try:
        functions = "\n".join(_function(tool["function"]) for tool in tools)
    except (KeyError, TypeError, AttributeError):
        return {"tools": tools}
    text = f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"
    return {"tools": tools, "tools_ts_str": text}


def as_shown(tools: Tools) -> Tools:
    """The tools with their properties in the prompt's order: sorted by name, and in TypeScript with
    the required ones first."""

    def required_first(schema: dict[str, Any]) -> dict[str, Any]:
        properties, required = schema.get("properties"), schema.get("required")
        if isinstance(properties, dict) and isinstance(required, list):
            names = sorted(properties, key=lambda name: name not in required)
            schema["properties"] = {name: properties[name] for name in names}
        return schema

    hook = required_first if "tools_ts_str" in declare_tools(tools) else None
    return list(json.loads(json.dumps(tools, sort_keys=True), object_hook=hook))


VL_REASONING = ReasoningFormat("◁think▷", "◁/think▷")
K25_REASONING = ReasoningFormat("<think>", "</think>")
K25_TOOLS = ToolFormat(
    section_begin="<|tool_calls_section_begin|>",
    call_begin="<|tool_call_begin|>",
    name_prefix="functions.",
    numbered=True,
    arguments_begin="<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
    section_end="<|tool_calls_section_end|>",
    declare=declare_tools,
    as_shown=as_shown,
)


def _function(function: Mapping[str, Any]) -> str:
    parameters = function.get("parameters") or {}
    argument, text = _object(parameters, ""), ""
    if '"$ref": "#"' in json.dumps(parameters):
        closed = _object({**parameters, "additionalProperties": None}, "")
        argument, text = "parameters", f"interface parameters {closed}\n"
    for name, schema in parameters.get("$defs", {}).items():
        text += f"{_comment(schema.get('description'), '')}interface {name} {_type(schema, '')}\n"
    text += _comment(function.get("description"), "")
    return f"{text}type {function['name']} = (_: {argument}) => any;"


def _type(schema: Any, indent: str) -> str:
    if isinstance(schema, bool) or not schema:
        return "null" if schema is False else "any"
    if "$ref" in schema:
        reference: str = schema["$ref"]
        if reference != "#" and not reference.startswith("#/$defs/"):
            raise KeyError(reference)
        return "parameters" if reference == "#" else reference.rpartition("/")[2]
    if "anyOf" in schema:
        return " | ".join(_type(option, indent) for option in schema["anyOf"])
    if "enum" in schema:
        return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in schema["enum"])
    kind = schema["type"]
    if isinstance(kind, list):
        return " | ".join(IN_UNIONS.get(option, str(option)) for option in kind)
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        item, inner = schema.get("items") or True, indent + INDENT
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{_type(item, inner)}\n{indent}>"
        return f"Array<{_type(item, indent)}>"
    return "number" if kind == "integer" else str(kind)


def _object(schema: Mapping[str, Any], indent: str) -> str:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    inner, fields = indent + INDENT, []
    for name in sorted(properties, key=lambda name: (name not in required, name)):
        field = properties[name]
        notes = _notes(field, inner)
        if isinstance(field, dict) and (default := field.get("default")) is not None:
            shown = (
                default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
            )
            notes += f"{inner}// Default: {shown}\n"
        fields.append(
            f"{notes}{inner}{name}{'' if name in required else '?'}: {_type(field, inner)}"
        )
    if (others := schema.get("additionalProperties")) is not None:
        fields.append(f"{inner}[k: string]: {'never' if others is False else _type(others, inner)}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    """The comment lines above a field: its description, then its constraints."""
    if not isinstance(schema, dict):
        return ""
    plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    names = CONSTRAINTS.get(schema["type"], ()) if plain else ()
    constraints = ", ".join(f"{name}: {schema[name]}" for name in names if name in schema)
    text = _comment(schema.get("description"), indent)
    return f"{text}{indent}// {constraints}\n" if constraints else text


def _comment(text: str | None, indent: str) -> str:
    lines = text.split("\n") if text else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
