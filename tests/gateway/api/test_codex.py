"""Requests of the shapes that Codex CLI sends. tests/clients runs the program itself."""

import openai
import pytest
from llguidance import LLMatcher

from chiasm.decoder.grammar.lark import BYTES, translate
from chiasm.runtime.errors import Overloaded, Unavailable
from tests.support.replies import error_of, events, qwen_call

RESPONSES = "/v1/responses"
CODEX = {"originator": "codex_exec"}
EDIT_GRAMMAR = """
start: "== edit" LF change+ "== end" LF?  // a comment
change: ("new " | "old ") path LF line*
path: /(.+)/
line: "+" /(.*)/ LF -> text
%import common.LF
"""
EDIT = '== edit\nnew a "b".txt\n+back\\slash\t😀\n+\n== end'
TOOLS = [
    {"type": "function", "name": "run", "strict": False, "parameters": {"type": "object"}},
    {
        "type": "namespace",
        "name": "tickets",
        "description": "The ticket system.",
        "tools": [{"type": "function", "name": "list", "parameters": {"type": "object"}}],
    },
    {
        "type": "custom",
        "name": "edit",
        "format": {"type": "grammar", "syntax": "lark", "definition": EDIT_GRAMMAR},
    },
    {"type": "web_search", "external_web_access": False},
]
FIELDS = {"tools": TOOLS, "store": False, "include": ["reasoning.encrypted_content"]}
FIELDS |= {"reasoning": {"summary": "auto"}, "prompt_cache_key": "1", "instructions": "Work."}


@pytest.fixture
def qwen(scripted):
    return scripted("qwen3-vl")


def test_calls_come_back_as_their_kinds_and_return_as_they_were_written(qwen):
    written = qwen_call("tickets__list", {}) + "\n" + qwen_call("edit", {"input": EDIT})
    qwen.decoder.says(written)
    with qwen.client.responses.stream(model=qwen.model, input="Go.", **FIELDS) as stream:
        deltas = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
        listing, edit = stream.get_final_response().output
    assert (listing.type, listing.namespace, listing.name) == ("function_call", "tickets", "list")
    assert (edit.type, edit.name, edit.input, "".join(deltas)) == (
        "custom_tool_call",
        "edit",
        EDIT,
        EDIT,
    )
    assert len(deltas) > 5
    assert "The ticket system." in qwen.decoder.prompt

    history = [{"role": "user", "content": "Go."}, listing.to_dict(), edit.to_dict()]
    history += [
        {"role": "developer", "content": [{"type": "input_text", "text": "A hook's note."}]},
        {"type": "function_call_output", "call_id": listing.call_id, "output": "None."},
        {"type": "custom_tool_call_output", "call_id": edit.call_id, "output": "Edited."},
    ]
    reply = qwen.http.post(RESPONSES, json=FIELDS | {"input": history})
    assert reply.headers["x-chiasm-ignored"] == "web_search"
    assert reply.json()["output"][-1]["input"] == EDIT
    assert written.replace("\\ud83d\\ude00", "😀") in qwen.decoder.prompt
    assert "Edited." in qwen.decoder.prompt


def allows(stack, definition, text, syntax="lark"):
    """Whether the grammar that the decoder is given lets the model write this input."""
    tool = {"type": "custom", "name": "edit"}
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    body = {"input": "Go.", "tools": [tool | {"format": form}], "tool_choice": tool}
    reply = stack.http.post(RESPONSES, json=body | {"enable_thinking": False})
    assert reply.is_success, reply.text
    call = qwen_call("edit", {"input": text}).replace("\\ud83d\\ude00", "😀")
    if "qwen_xml" in (tag := stack.decoder.starts[-1].sampling.structural_tag):
        parameter = f"<parameter=input>\n{text}\n</parameter>"
        call = f"<tool_call>\n<function=edit>\n{parameter}\n</function>\n</tool_call>"
    return matches(translate(tag).lark, call)


def matches(lark, text):
    matcher = LLMatcher(BYTES, lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


SUMS = """
?start: term (SIGN term)* ["=" INT ~ 1 .. 2]
term: "a".."c" | "NIL"i | (INT
  | FRACTION)
SIGN: "+" | "-"
FRACTION: /0\\.\\d+/
%import common.INT
%import common.WS_INLINE
%ignore WS_INLINE
"""


@pytest.mark.parametrize("family", ["qwen3-vl", pytest.param("qwen3.5", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        (EDIT_GRAMMAR, [EDIT, f"{EDIT}\n"], [EDIT[:-1], "== edit\n== end", EDIT.replace("+", "-")]),
        (SUMS, ["a + 12-nil", "0.5 = 3"], ["d", "a +", "a b", "0x5"]),
    ],
    ids=["edit", "sums"],
)
def test_a_custom_tools_grammar_is_enforced(scripted, family, definition, good, bad):
    """llguidance's own reading of the grammar is the reference."""
    for text in (*good, *bad):
        assert (
            allows(scripted(family), definition, text)
            == matches(definition, text)
            == (text in good)
        )


def test_a_regex_is_enforced_and_a_grammar_that_cannot_be_is_refused(qwen):
    assert [allows(qwen, r"\d+|none", t, "regex") for t in ("12", "12 none")] == [True, False]
    doubling = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"'
    for definition, cause in {
        'start: "(" start? ")"': "contains itself",
        "start: other": "does not define other",
        "start: <|im_end|>": "'<' has no meaning",
        doubling: "too large",
        'start: ("a"': "tools[0].format",
    }.items():
        form = {"type": "grammar", "definition": definition}
        body = {"input": "Go.", "tools": [{"type": "custom", "name": "edit", "format": form}]}
        assert cause in error_of(qwen.http.post(RESPONSES, json=body))["message"]


def test_failures_come_in_the_forms_that_codex_acts_on(qwen):
    def ask(headers, **more):
        return qwen.http.post(
            RESPONSES, json={"input": "Go.", "stream": True} | more, headers=headers
        )

    assert error_of(ask({}, input="a b " * 5000))["code"] == "context_length_exceeded"
    failed = events(ask(CODEX, input="a b " * 5000))[-1]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    qwen.decoder.says("", then=Overloaded("Full."))
    assert [ask(headers).status_code for headers in ({}, CODEX)] == [429, 503]
    qwen.decoder.says("Half", then=Unavailable("Gone."))
    assert [event["type"] for event in events(ask(CODEX))[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="Gone"):
        list(qwen.client.responses.create(model=qwen.model, input="Go.", stream=True))
