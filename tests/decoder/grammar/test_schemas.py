"""A grammar allows a schema's valid values and no others. The jsonschema package is the judge."""

import asyncio
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from chiasm.decoder.grammar.lark import translate
from chiasm.decoder.grammar.translator import Translator
from chiasm.gateway.api.controls import read_format
from chiasm.gateway.prompt.grammar import structural_tag
from chiasm.runtime.errors import InvalidRequest
from tests.support.grammars import accepts

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
VALUES = [
    *[None, True, 0, 1, 3, 4, 11, -2, -3, 1.5, "", "a", "ab", "abcd", "xaby", "2024-02-01"],
    *['a"', "a\n", "\\", "é日", "https://a.b/c", "see https://", "x.png", " ", "a b"],
    *[[], [1], [1, 1], [1, "a"], ["a", 1], [1, 2, 3], {}, {"a": 1}, {"a": "x"}, {"b": 1}],
    *[{"a": 1, "b": 1}, {"a": 1, "b": "x"}, {"a": {"a": 1}}],
]
CLOSED = {"type": "object", "additionalProperties": False}
EXACT = [
    {"type": "object"},
    {"type": "integer", "minimum": 1, "exclusiveMaximum": 4},
    {"type": "number", "exclusiveMinimum": 1, "maximum": 3},
    {"type": "integer", "multipleOf": 2, "minimum": -10},
    {"type": "string", "minLength": 1},
    {"type": "string", "minLength": 1, "maxLength": 2},
    *({"type": "string", "pattern": p} for p in ("^a+b$", "^https://", r"\S", r"\.png$", "ab")),
    {"type": "string", "pattern": "^a", "maxLength": 2},
    {"type": "string", "format": "date"},
    {"type": ["integer", "null"], "minimum": 3},
    {"type": "string", "enum": ["a", 1]},
    {"const": 4},
    {"minimum": 3},
    {"anyOf": [STRING, {"type": "null"}]},
    {"anyOf": [INTEGER], "minimum": 3},
    {"allOf": [INTEGER, {"minimum": 3}]},
    {"oneOf": [INTEGER, STRING]},
    {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [INTEGER, STRING]},
    {"type": "object", "required": ["a"]},
    {"type": "object", "additionalProperties": INTEGER, "minProperties": 1, "maxProperties": 1},
    {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": STRING},
    {"type": "object", "propertyNames": {"enum": ["b"]}},
    {"type": "object", "patternProperties": {"^a$": INTEGER}},
    CLOSED | {"properties": {"not": INTEGER, "a": INTEGER}},
    {"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": INTEGER}},
    {"oneOf": [CLOSED | {"properties": {"a": {"const": a}}, "required": ["a"]} for a in (1, "x")]},
]
# Each with the place of what cannot be enforced.
PARTIAL = [
    ({"type": "integer", "not": {"const": 1}}, "#/not"),
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, "#/uniqueItems"),
    ({"type": "array", "contains": STRING}, "#/contains"),
    ({"type": "string", "pattern": "(?=a)", "maxLength": 2}, "#/pattern"),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "#/oneOf"),
    (CLOSED | {"properties": {"a": {"type": "string", "format": "hue"}}}, "#/properties/a/format"),
]
INVALID = [
    {"type": "text"},
    {"type": "object", "required": "a"},
    {"$ref": "#/$defs/absent"},
    {"$ref": "#"},
    {"$ref": "https://example.com/schema.json"},
    {"type": "integer", "minimum": 5, "maximum": 4},
    {"enum": []},
]


def response_format(schema, strict):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": strict}}


def tag_of(schema, strict=True):
    return structural_tag(read_format(response_format(schema, strict), "response_format"))


def allowed(grammar):
    return [v for v in VALUES if accepts(grammar.lark, json.dumps(v, ensure_ascii=False))]


def valid(schema):
    judge = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    return [value for value in VALUES if judge.is_valid(value)]


@pytest.mark.parametrize("schema", EXACT, ids=json.dumps)
def test_exactly_the_valid_values_are_allowed(schema):
    grammar = translate(tag_of(schema))
    assert (allowed(grammar), grammar.unenforced) == (valid(schema), ())


@pytest.mark.parametrize(("schema", "place"), PARTIAL, ids=str)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_named(schema, place):
    where, _, keyword = place.rpartition("/")
    with pytest.raises(InvalidRequest, match=f"has {keyword} at {where}, "):
        translate(tag_of(schema))
    grammar = translate(tag_of(schema, strict=False))
    assert grammar.unenforced == (f"response_format.json_schema.schema{place}",)
    assert all(value in allowed(grammar) for value in valid(schema))
    assert None not in allowed(grammar)  # the rest still holds


@pytest.mark.parametrize("schema", INVALID, ids=json.dumps)
def test_invalid_schemas_are_refused(schema):
    with pytest.raises(InvalidRequest, match="schema"):
        translate(tag_of(schema))


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


def limited(kind, **limits):
    return Annotated[kind, pydantic.Field(**limits)]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (datetime.date, "2024-02-29", "2024-13-01"),
        (datetime.datetime, "2024-02-01T10:00:00Z", "noon"),
        (datetime.timedelta, "PT5M", "soon"),
        (uuid.UUID, str(uuid.UUID(int=5)), "5"),
        (pydantic.UUID4, str(uuid.UUID(int=5, version=4)), str(uuid.UUID(int=5, version=1))),
        (decimal.Decimal, "1.50", True),
        (pydantic.HttpUrl, "https://example.com/a?b=c", "two words"),
        (pathlib.Path, "/a b/c.txt", 1),
        (ipaddress.IPv4Address, "192.0.2.1", "192.0.2"),
        (set[str], ["a", "b"], [1]),
        (tuple[int, str], [1, "a"], [1]),
        (dict[Colour, int], {"red": 1}, {"blue": 1}),
        (Colour | None, None, "blue"),
        (limited(int, multiple_of=5), -15, "5"),
        (limited(float, multiple_of=0.5, ge=0), 1.5, 1.2),
        (limited(str, pattern="^[a-z]+", max_length=4), "a\nb", "abcde"),
        (limited(Cat | Dog, discriminator="kind"), {"kind": "dog", "friend": {"kind": "dog"}}, {}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_pydantics_field_types(kind, good, bad):
    model = pydantic.create_model("Answer", value=(kind, ...))
    model.model_validate({"value": good})
    lark = translate(tag_of(model.model_json_schema(), strict=False)).lark
    assert accepts(lark, json.dumps({"value": good}))
    assert not accepts(lark, json.dumps({"value": bad}))


async def test_no_schema_stalls_or_kills_the_checker():
    chain = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(5000)}
    options = [{"anyOf": [{"required": [f"{x}{n}"]} for x in "abc"]} for n in range(30)]
    hard = [{"$ref": "#/$defs/d0", "$defs": chain | {"d5000": {}}}, {"allOf": options}]
    easy = {"type": "string", "pattern": "^.{1,5000}$"}
    translator = Translator()
    deep, explosive, grammar = await asyncio.gather(
        *(translator.translate(tag_of(schema)) for schema in [*hard, easy]), return_exceptions=True
    )
    assert "more than 100 references" in deep.message
    assert explosive.code == "invalid_schema"
    assert accepts(grammar.lark, '"short"')
    assert await translator.translate(tag_of(easy)) is grammar  # checked once
    await translator.close()


def test_a_strict_multiple_that_may_be_any_negative_number_is_refused_and_not_narrowed():
    schema = {"type": "number", "multipleOf": 0.01}
    wanted = {"type": "json_schema", "schema": schema, "strict": True}
    with pytest.raises(InvalidRequest, match=r"multipleOf.*Give it a minimum"):
        translate(structural_tag(read_format(wanted, "response_format")))
