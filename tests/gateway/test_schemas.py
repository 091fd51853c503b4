"""A schema is enforced in full, or refused. The jsonschema package is the judge."""

import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string as accepts

from chiasm.decoder.grammar import check_grammar
from chiasm.errors import InvalidRequest
from chiasm.gateway.api.controls import read_format
from chiasm.gateway.prompt.grammar import structural_tag

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
VALUES = [
    *[None, True, 0, 1, 3, 4, 11, -2, 1.5, "", "a", "ab", "abcd", "xaby", "2024-02-01", 'a"'],
    *[[], [1], [1, 1], [1, "a"], ["a", 1], [1, 2, 3], {}, {"a": 1}, {"a": "x"}, {"b": 1}],
    *[{"a": 1, "b": 1}, {"a": 1, "b": "x"}, {"a": {"a": 1}}],
]
ENFORCED = [
    {"type": "object"},
    {"type": "integer", "minimum": 1, "exclusiveMaximum": 4},
    {"type": "number", "exclusiveMinimum": 1, "maximum": 3},
    {"type": "string", "minLength": 1, "maxLength": 2},
    {"type": "string", "pattern": "^a+b$"},
    {"type": "string", "format": "date"},
    {"type": ["integer", "null"], "minimum": 3},
    {"type": "string", "enum": ["a", "ab"]},
    {"const": 4},
    {"anyOf": [STRING, {"type": "null"}]},
    {"allOf": [INTEGER]},
    {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [INTEGER, STRING]},
    {"type": "object", "additionalProperties": INTEGER, "minProperties": 1, "maxProperties": 1},
    {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]},
    {"properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"], "$defs": {"n": INTEGER}},
    {"type": "object", "properties": {"not": INTEGER, "a": INTEGER}},
    {"oneOf": [INTEGER, STRING]},
    {"oneOf": [{"properties": {"a": {"const": a}}, "required": ["a"]} for a in (1, "x")]},
]
DOUBTFUL = [
    {"type": "integer", "multipleOf": 2},
    {"type": "integer", "not": {"const": 1}},
    {"type": "array", "uniqueItems": True},
    {"type": "array", "contains": STRING},
    {"type": "object", "required": ["a"]},
    {"type": "string", "pattern": "^a.*$", "maxLength": 2},
    {"type": "string", "pattern": "(?=a)"},
    {"type": "string", "enum": ["a", 1]},
    {"minimum": 3},
    {"minProperties": 1},
    {"allOf": [INTEGER, {"minimum": 3}]},
    {"anyOf": [INTEGER], "minimum": 3},
    {"type": "integer", "anyOf": [INTEGER, STRING]},
    {"oneOf": [INTEGER, {"type": "number"}]},
    {"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": INTEGER}},
    {"if": INTEGER, "then": {"minimum": 3}},
    {
        "type": "object",
        "properties": {"a": INTEGER, "b": INTEGER},
        "dependentRequired": {"a": ["b"]},
    },
    {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": STRING},
    {"type": "object", "propertyNames": {"enum": ["b"]}},
    {"type": "object", "patternProperties": {"^a$": INTEGER}},
    {"type": "array", "items": {"type": "integer", "multipleOf": 2}},
]
INVALID = [
    {"type": "text"},
    {"type": "object", "required": "a"},
    {"$ref": "#/$defs/absent"},
    {"$ref": "https://example.com/schema.json"},
    {"type": "integer", "minimum": 5, "maximum": 4},
    {"enum": []},
]


def compiled(schema):
    fields = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    tag = structural_tag(read_format(fields, "response_format"))
    check_grammar(tag)
    return xgrammar.Grammar.from_structural_tag(tag)


def allowed(schema):
    grammar = compiled(schema)
    values = [value for value in VALUES if accepts(grammar, json.dumps(value))]
    judge = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert [value for value in values if not judge.is_valid(value)] == []
    return values


@pytest.mark.parametrize("schema", ENFORCED, ids=json.dumps)
def test_common_schemas_are_enforced(schema):
    assert allowed(schema)


@pytest.mark.parametrize("schema", DOUBTFUL, ids=json.dumps)
def test_no_schema_is_enforced_in_part(schema):
    try:
        allowed(schema)
    except InvalidRequest as refusal:
        assert refusal.code == "invalid_schema"  # noqa: PT017 - either outcome is right


@pytest.mark.parametrize("schema", INVALID, ids=json.dumps)
def test_invalid_schemas_are_refused(schema):
    with pytest.raises(InvalidRequest, match="schema"):
        compiled(schema)


def test_pydantic_models_are_taken():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = pydantic.Field(9, ge=0, description="Left")

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Home(pydantic.BaseModel):
        pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
        next_door: "Home | None" = None

    home = Home(pets=[Cat(kind="cat"), Dog(kind="dog")], next_door=Home(pets=[]))
    assert accepts(compiled(Home.model_json_schema()), json.dumps(home.model_dump()))
