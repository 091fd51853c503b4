"""Refuses JSON schemas that are invalid, or that a grammar would enforce only in part."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing.jsonschema import DRAFT202012

from chiasm.errors import InvalidRequest

# xgrammar compiles a schema that has these, and then ignores them.
IGNORED = (
    "not",
    "if",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "uniqueItems",
    "contains",
    "multipleOf",
)
LOOKAHEAD = re.compile(r"\(\?[=!]")
# It reads only the first of these in a schema, and no constraint beside it.
EXCLUSIVE = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
CONSTRAINTS = {
    *("properties", "required", "additionalProperties", "items", "prefixItems"),
    *("minProperties", "maxProperties", "propertyNames", "patternProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}


INFERRED = {"properties", "required", "additionalProperties", "items", "prefixItems"}  # the type


def check_schema(schema: Mapping[str, Any], param: str) -> None:
    """Messages name the place and the keyword, but quote nothing from the schema."""
    dialect = Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        dialect = validator_for(schema, default=dialect)  # type: ignore[assignment]
    for error in dialect(dialect.META_SCHEMA).iter_errors(dict(schema)):
        place = "/".join(str(step)[:40] for step in error.absolute_path)
        raise _refusal(param, f"is not a valid JSON schema at #/{place}")
    for part in _parts(schema):
        if problem := _unenforceable(part):
            raise _refusal(param, f"has {problem}, which the grammar cannot enforce")


def _parts(schema: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(schema, Mapping):
        yield schema
        for inner in DRAFT202012.subresources_of(schema):
            yield from _parts(inner)


def _unenforceable(schema: Mapping[str, Any]) -> str | None:
    for keyword in IGNORED:
        if schema.get(keyword, False) is not False:
            return keyword
    if not str(schema.get("$ref", "#")).startswith("#"):
        return "a $ref to another document"
    if len(schema.get("allOf", ())) > 1:
        return "an allOf of several schemas"
    patterns = [schema.get("pattern", ""), *schema.get("patternProperties", ())]
    if any(LOOKAHEAD.search(pattern) for pattern in patterns):
        return "a pattern that looks ahead"
    if "oneOf" in schema and "discriminator" not in schema and not _disjoint(schema["oneOf"]):
        return "a oneOf whose options may overlap (use anyOf)"
    if exclusive := [keyword for keyword in EXCLUSIVE if keyword in schema]:
        if exclusive == ["const", "enum"]:  # as older pydantic writes a single literal
            return None
        others = [*exclusive[1:], *sorted(CONSTRAINTS & schema.keys())]
        if "type" in schema and not _implies_type(schema, exclusive[0]):
            others.append("a narrower type")
        return f"{others[0]} beside {exclusive[0]}" if others else None
    if not set(schema.get("required", ())) <= set(schema.get("properties", ())):
        return "a required key that is not among its properties"
    if "type" not in schema and (loose := schema.keys() & CONSTRAINTS - INFERRED):
        return f"{min(loose)} without a type"
    return None


def _implies_type(schema: Mapping[str, Any], keyword: str) -> bool:
    given = schema[keyword]
    if keyword in ("const", "enum"):
        typed = Draft202012Validator({"type": schema["type"]})
        return all(map(typed.is_valid, given if keyword == "enum" else [given]))
    return keyword != "$ref" and all(_get(option, "type") == schema["type"] for option in given)


def _disjoint(options: list[Any]) -> bool:
    """Whether the options differ in type, in value, or in the value of one required key."""

    def differ(values: list[Any]) -> bool:
        return None not in values and len(set(map(repr, values))) == len(values)

    kinds = [_get(option, "type") for option in options]
    if all(isinstance(k, str) for k in kinds) and differ(
        [k.replace("integer", "number") for k in kinds]
    ):
        return True
    return differ([_get(option, "const") for option in options]) or any(
        all(name in (_get(option, "required") or ()) for option in options)
        and differ([_get(option, "properties", name, "const") for option in options])
        for name in _get(options[0], "required") or ()
    )


def _get(schema: Any, *path: str) -> Any:
    for step in path:
        schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema


def _refusal(param: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"{param} {problem}.", param, "invalid_schema")
