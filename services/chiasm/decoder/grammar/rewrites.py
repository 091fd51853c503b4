"""Rewrites keywords that Pydantic, Zod and others emit into ones that llguidance supports."""

from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator

from chiasm.decoder.grammar.walk import Schema, parts, resolved

UUID = "^x{8}-x{4}-Vx{3}-[89abAB]x{3}-x{12}$".replace("x", "[0-9a-fA-F]")
# Pydantic's own formats. Those without a pattern take any string.
PYDANTIC_FORMATS = {
    **dict.fromkeys(("path", "file-path", "directory-path", "password", "binary"), ""),
    **{f"uuid{version}": UUID.replace("V", str(version)) for version in range(1, 9)},
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
MAX_NEGATIVE_MULTIPLES = 1000
OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "required"}


def rewrite(root: Schema, part: Schema) -> None:
    """Rewrites one subschema in place, without changing which values it accepts."""
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    if part.get("not") == {}:  # Zod's "undefined"
        part.clear()
        part["enum"] = []
    if "propertyNames" in part and not part.keys() & {"properties", "patternProperties"}:
        _rewrite_names(part, resolved(root, part["propertyNames"]))
    name = part.get("format")
    if isinstance(name, str) and name in PYDANTIC_FORMATS and "pattern" not in part:
        del part["format"]
        if pattern := PYDANTIC_FORMATS[name]:
            part["pattern"] = pattern
    if name == "ipvanyaddress" and "anyOf" not in part:
        del part["format"]
        part["anyOf"] = [{"format": "ipv4"}, {"format": "ipv6"}]


def _rewrite_names(part: Schema, names: Any) -> None:
    """Replaces `propertyNames`, if it allows any string, an enum or a pattern."""
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    values = part.get("additionalProperties", {})
    match {key: names[key] for key in names.keys() - {"type", "title", "description"}}:
        case {"enum": list(keys), **rest} if not rest:
            part |= {"properties": dict.fromkeys(map(str, keys), values)}
            part["additionalProperties"] = False
        case {"pattern": str(pattern), **rest} if not rest:
            part |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case other if other:
            return
    del part["propertyNames"]


def allow_negative_multiples(part: Schema) -> bool:
    """Lists the negative multiples, since llguidance allows no minus sign under multipleOf.

    Returns whether the result is exact. With too many to list, any negative number passes.
    """
    step, bounds = part.get("multipleOf"), {key: part[key] for key in BOUNDS if key in part}
    if not all(type(number) in (int, float) for number in (step, *bounds.values())) or not step:
        return True
    lowest = max(bounds.get(key, float("-inf")) for key in ("minimum", "exclusiveMinimum"))
    if lowest >= 0:
        return True
    exact: bool = lowest >= -MAX_NEGATIVE_MULTIPLES * step
    negative: Schema = {"exclusiveMaximum": 0}
    if exact:
        steps = (float(-n * Decimal(str(step))) for n in range(1, MAX_NEGATIVE_MULTIPLES + 1))
        within = filter(Draft202012Validator(bounds).is_valid, steps)
        negative = {"enum": [int(number) if number.is_integer() else number for number in within]}
    either = {"anyOf": [{"multipleOf": part.pop("multipleOf"), "minimum": 0}, negative]}
    part["allOf"] = [*part.get("allOf", ()), either]
    return exact


def close_objects(root: Schema) -> None:
    """Defaults additionalProperties to false in objects that list their properties, since a tool
    would not accept other keys. Merged schemas stay open: each lists only some of the keys."""
    merged: set[int] = set()
    for part, _ in parts(root):
        sources = len(part.get("allOf", ())) + len(part.keys() & {"anyOf", "oneOf", "$ref"})
        if sources + bool(part.keys() & OBJECT_KEYWORDS) > 1 and id(part) not in merged:
            merged.update(id(inner) for inner, _ in parts(root, part))
    for part, _ in parts(root):
        keys, required = part.get("properties"), part.get("required", [])
        if not isinstance(keys, dict) or not isinstance(required, list) or id(part) in merged:
            continue
        has_others = part.keys() & {"patternProperties", "minProperties"}
        if (keys or part is root) and not has_others and all(name in keys for name in required):
            part.setdefault("additionalProperties", False)
