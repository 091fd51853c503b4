"""Walks the subschemas ("parts") of a JSON schema."""

from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

# llguidance follows references by recursion, and a few thousand overflow its stack.
MAX_REFERENCE_DEPTH = 100
SCHEMAS_BY_NAME = ("properties", "patternProperties")
SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)


class SchemaError(Exception):
    """A fault in a schema. The message completes "The schema ...", and quotes no values."""


def parts(root: Schema, start: Schema | None = None) -> Iterator[tuple[Schema, str]]:
    """Yields each subschema that can be reached from `start` once, with its JSON pointer. The
    caller may edit a subschema: its children are read afterwards."""
    seen: set[int] = set()
    waiting: list[tuple[Any, str, int]] = [(root if start is None else start, "#", 0)]
    while waiting:
        part, place, depth = waiting.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        if depth > MAX_REFERENCE_DEPTH:
            raise SchemaError(f"has a chain of more than {MAX_REFERENCE_DEPTH} references")
        seen.add(id(part))
        yield part, place
        if is_pointer(reference := part.get("$ref")):
            waiting.append((_look_up(root, str(reference), place), str(reference), depth + 1))
        children = [(child, f"{place}/{steps}", depth) for steps, child in _children(part)]
        waiting += reversed(children)


def is_pointer(reference: object) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def resolved(root: Schema, part: Any) -> Any:
    """The subschema, with its $ref replaced by the keywords that it points to."""
    for _ in range(MAX_REFERENCE_DEPTH):
        if not isinstance(part, dict) or not is_pointer(part.get("$ref")):
            break
        target = _look_up(root, part["$ref"], "#")
        beside = {keyword: value for keyword, value in part.items() if keyword != "$ref"}
        part = target | beside if isinstance(target, dict) else target
    return part


def outline(root: Schema, part: Any, depth: int) -> Any:
    """A copy of the subschema without references, which accepts anything below `depth` levels."""
    if isinstance(part, list):
        return [outline(root, item, depth) for item in part]
    if not isinstance(part, dict):
        return part
    if depth < 0:
        return {}
    if not isinstance(part := resolved(root, part) if depth else part, dict):
        return part
    copy = {key: value for key, value in part.items() if key not in ("$defs", "definitions")}
    copy.pop("$ref", None)
    for keyword in copy.keys() & SCHEMAS:
        copy[keyword] = outline(root, copy[keyword], depth - 1)
    for keyword in copy.keys() & SCHEMAS_BY_NAME:
        if isinstance(named := copy[keyword], dict):
            copy[keyword] = {name: outline(root, named[name], depth - 1) for name in named}
    return copy


def _children(part: Schema) -> Iterator[tuple[str, Any]]:
    for keyword, value in part.items():
        if keyword in SCHEMAS_BY_NAME and isinstance(value, dict):
            for name, child in value.items():
                yield f"{keyword}/{name.replace('~', '~0').replace('/', '~1')}", child
        elif keyword in SCHEMAS and isinstance(value, list):
            yield from ((f"{keyword}/{index}", child) for index, child in enumerate(value))
        elif keyword in SCHEMAS:
            yield keyword, value


def _look_up(root: Schema, pointer: str, place: str) -> Any:
    found: Any = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        raise SchemaError(f"does not compile: the $ref at {place} points to nothing") from None
    return found
