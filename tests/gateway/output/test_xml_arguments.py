"""Qwen3.5's arguments come back as the JSON that they were written from."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.gateway.output.xml_arguments import XmlArguments
from chiasm.gateway.request import OutputRules
from chiasm.models.native.qwen.markup import QWEN_REASONING, XML_TOOLS
from tests.gateway.output.test_output import CUTS, read

FRAGMENTS = ["7", "true", "\n", " ", '"', "\\", "<", "😀", "</function>\n</tool_call>", "</think>"]
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
VALUES = TEXT | st.integers() | st.booleans() | st.none() | st.lists(TEXT, max_size=2)
ARGUMENTS = st.dictionaries(st.sampled_from(["a", "b-c", "é"]), VALUES)
TYPES = {str: "string", int: "integer", bool: "boolean", type(None): "null", list: "array"}


def written(name, arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@given(st.lists(ARGUMENTS, min_size=1, max_size=3), CUTS)
def test_any_calls_however_they_are_cut(calls, cuts):
    calls = {f"tool{index}": arguments for index, arguments in enumerate(calls)}
    schemas = {
        name: {"properties": {key: {"type": TYPES[type(v)]} for key, v in arguments.items()}}
        for name, arguments in calls.items()
    }
    rules = OutputRules(reasoning=QWEN_REASONING, tools=XML_TOOLS, tool_schemas=schemas)
    text = "<think>\nhm\n</think>\n\nSo." + "\n".join(map(written, calls, calls.values()))
    reasoning, content, heard, _ = read(text, cuts, rules, constrained=True)
    assert (reasoning, content) == ("hm", "So.")
    assert {name: json.loads(arguments) for name, arguments in heard} == calls


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, " 1 ", "1"),
        ({"$ref": "#/$defs/zip"}, "01234", "01234"),
        ({"$ref": "#/$defs/zip"}, "1234", "1234"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({}, "None", "None"),
    ],
)
def test_the_schema_decides_a_values_type(schema, text, expected):
    arguments = XmlArguments({"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}}})
    converted = arguments.convert(f"<parameter=a>\n{text}\n</parameter>\n") + arguments.close()
    assert json.loads(converted) == {"a": expected}


def test_a_long_string_is_passed_on_before_it_ends():
    arguments = XmlArguments({"properties": {"code": {"type": "string"}}})
    assert arguments.convert('<parameter=code>\nprint("a")') == r'{"code": "print(\"a\")'
