"""Reduces a JSON schema to what llguidance can enforce, by asking llguidance what it compiles."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator
from llguidance import LLMatcher

from chiasm.decoder.grammar.rewrites import allow_negative_multiples, close_objects, rewrite
from chiasm.decoder.grammar.walk import Schema, SchemaError, outline, parts

# Whitespace is fixed: llguidance cannot bound it, and an unsure model writes spaces for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LABELS = ("$id", "id", "$schema")  # these constrain nothing
# These keywords are tested first, since support for the others depends on them.
STRUCTURE = ("type", "properties", "required", "additionalProperties", "prefixItems", "items")
DISCRIMINATOR_DEPTH = 3  # from a oneOf to an option, to its property, to that one's options
META_SCHEMAS = [kind(kind.META_SCHEMA) for kind in (Draft202012Validator, Draft7Validator)]
ERROR_PREFIX = re.compile(r"at \d+\(\d+\): (failed to compile JSON schema: )?")


@dataclass
class Enforceable:
    schema: Schema
    left_out: list[str] = field(default_factory=list)  # unenforced keywords, as JSON pointers


def enforceable(given: Mapping[str, Any], *, strict: bool) -> Enforceable:
    """A copy of the schema that llguidance compiles, with a list of what was left out.

    Raises SchemaError for an invalid schema, and for a strict one with anything left out.
    """
    result = Enforceable(root := json.loads(json.dumps(given)))
    for part, place in parts(root):
        rewrite(root, part)
        if not str(part.get("$ref", "#")).startswith("#"):  # another document
            del part["$ref"]
            result.left_out.append(f"{place}/$ref")
    if problem_with(json_rule(root)):
        for part, place in parts(root):
            result.left_out += _drop_unsupported(root, part, place)
        for part, place in list(parts(root)):
            result.left_out += _as_any_of(root, part, place)
    if strict and result.left_out:
        raise strict_refusal(result.left_out[0])
    close_objects(root)
    for part, place in list(parts(root)):
        if not allow_negative_multiples(part):
            if strict:
                raise SchemaError(
                    f"has multipleOf at {place[:200]}, which the grammar cannot enforce for so "
                    "many negative numbers. Give it a minimum, take it out, or set strict to false"
                )
            result.left_out.append(f"{place}/multipleOf")
    if problem := problem_with(json_rule(root)):
        if strict or _is_unsatisfiable(problem):
            raise SchemaError(f"does not compile: {problem}")
        return Enforceable({"type": "object"} if root.get("type") == "object" else {}, ["#"])
    return result


def strict_refusal(pointer: str) -> SchemaError:
    place, _, keyword = pointer.rpartition("/")
    return SchemaError(
        f"has {keyword[:40]} at {place[:200]}, which the grammar cannot enforce. "
        "Take it out, or set strict to false to have the rest enforced"
    )


def json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": LAYOUT})


def problem_with(rule: str) -> str:
    """llguidance's error for this body of a Lark rule, or "" if it is valid."""
    return first_line(LLMatcher.validate_grammar(f"start: {rule}"))


def first_line(error: str) -> str:
    """The reason in an llguidance error, without the lines that quote the grammar."""
    reasons = [line for line in error.splitlines() if line.startswith("error: ")]
    line = ERROR_PREFIX.sub("", (reasons or error.splitlines() or [""])[0])
    return line.removeprefix("error: ")[:200]


def _drop_unsupported(root: Schema, part: Schema, place: str) -> Iterator[str]:
    """Removes the keywords that llguidance rejects from a subschema, and yields their pointers."""
    alone = outline(root, part, 0)
    if isinstance(alone.get("oneOf"), list):  # _as_any_of checks it, with its options
        del alone["oneOf"]
    if _is_supported(alone):
        return
    kept: Schema = {}
    # `format` is tried last: an unknown format is no loss if a pattern beside it is enforced.
    for keyword in sorted(alone, key=lambda key: (key not in STRUCTURE, key == "format")):
        if _is_supported(kept | {keyword: alone[keyword]}):
            kept[keyword] = alone[keyword]
            continue
        value = part.pop(keyword)
        if keyword in LABELS:
            continue
        if not any(meta.is_valid({keyword: value}) for meta in META_SCHEMAS):
            raise SchemaError(f"is not a valid JSON schema at {place[:200]}/{keyword[:40]}")
        # Without the patterns, additionalProperties would reject the keys that they matched.
        if keyword == "patternProperties":
            part.pop("additionalProperties", None)
        if not (keyword == "format" and "pattern" in kept):
            yield f"{place}/{keyword}"


def _as_any_of(root: Schema, part: Schema, place: str) -> Iterator[str]:
    """Turns oneOf into anyOf, and yields its pointer if a value might match two options.

    llguidance accepts oneOf only if it can prove the options disjoint, and does not follow
    references to do so.
    """
    if not isinstance(part.get("oneOf"), list):
        return
    overlapping = not _is_supported(outline(root, part, DISCRIMINATOR_DEPTH))
    options = part.pop("oneOf")
    if "anyOf" in part:
        part["allOf"] = [*part.get("allOf", ()), {"anyOf": options}]
    else:
        part["anyOf"] = options
    if overlapping:
        yield f"{place}/oneOf"


def _is_supported(schema: Schema) -> bool:
    problem = problem_with(json_rule(schema))
    return not problem or _is_unsatisfiable(problem)


def _is_unsatisfiable(problem: str) -> bool:
    return problem.startswith("Unsatisfiable")
