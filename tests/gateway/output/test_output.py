"""The parsers give the same result however the text is cut."""

import json
from itertools import pairwise
from types import SimpleNamespace

from hypothesis import example, given, settings
from hypothesis import strategies as st

from chiasm.gateway.output.choice import ChoiceReader
from chiasm.gateway.request import Job, OutputRules, Prompt, SamplingParams
from chiasm.gateway.result import Output
from chiasm.models.markup import PLAIN_TOOLS
from chiasm.models.native.kimi.markup import K25_REASONING, K25_TOOLS, VL_REASONING
from chiasm.wire.v1 import decoder_pb2 as pb
from tests.support.replies import kimi_calls

FRAGMENTS = [
    *["◁think▷", "◁/think▷", "◁", "<think>", "</think>", "</", "<|", "<|im_end|>", "<|im_"],
    *["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"],
    *["<|tool_call_argument_begin|>", "<|tool_call_end|>", "functions.f:0", '"', "\\", "{}"],
    *['<tool_call>{"name": "', '", "arguments": ', "}</tool_call>", "ab", "abc", " ", "\n", "😀"],
]
MARKUP = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
PROSE = st.text("ab <|/◁😀\n", max_size=12)
CUTS = st.lists(st.integers(0, 400), max_size=40) | st.just(list(range(1000)))
RULES = st.builds(
    OutputRules,
    stop=st.sampled_from([(), ("bc", "abc "), ("\n\n", "<")]),
    end_texts=st.sampled_from([(), ("<|im_end|>",)]),
    reasoning=st.sampled_from([None, VL_REASONING, K25_REASONING]),
    starts_thinking=st.booleans(),
    tools=st.sampled_from([None, K25_TOOLS, PLAIN_TOOLS]),
    parallel_calls=st.booleans(),
)


def read(text, cuts, rules, *, constrained=False, reason=pb.FINISH_REASON_STOP):
    """Each piece of the text's bytes is one token, so cuts fall inside characters too."""
    data = text.encode()
    bounds = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    pieces = [data[start:end] for start, end in pairwise(bounds)] + [b""]
    tokenizer = SimpleNamespace(token_bytes=pieces.__getitem__, special_ids=())
    job = Job(Prompt(""), SamplingParams(structural_tag="x" * constrained), rules)
    reader, whole = ChoiceReader(tokenizer, job, 0), Output(0)
    for token_id in range(len(pieces)):
        finish = reason if token_id == len(pieces) - 1 else None
        whole.extend(reader.read(pb.Tokens(token_ids=[token_id], finish_reason=finish)))
        if whole.finish_reason:
            break
    calls = [(call.name, call.arguments) for call in whole.tool_calls]
    return whole.reasoning, whole.content, calls, whole.finish_reason


@settings(max_examples=1000)
@example("a<|im_end|>◁", [12], OutputRules(end_texts=("<|im_end|>",)), False, pb.FINISH_REASON_STOP)
@given(
    MARKUP,
    CUTS,
    RULES,
    st.booleans(),
    st.sampled_from([pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH]),
)
def test_any_text(text, cuts, rules, constrained, reason):
    options = {"constrained": constrained, "reason": reason}
    assert read(text, cuts, rules, **options) == read(text, [], rules, **options)


@given(PROSE, PROSE, st.lists(st.dictionaries(PROSE, MARKUP, max_size=2), max_size=3), CUTS)
def test_a_well_formed_answer_comes_apart_exactly(reasoning, content, arguments, cuts):
    calls = [
        (f"tool_{i}", json.dumps(value, ensure_ascii=False)) for i, value in enumerate(arguments)
    ]
    text = f"{reasoning}</think>{content}" + (kimi_calls(*calls) if calls else "")
    rules = OutputRules(reasoning=K25_REASONING, starts_thinking=True, tools=K25_TOOLS)
    finish = "tool_calls" if calls else "stop"
    assert read(text, cuts, rules, constrained=True) == (reasoning, content, calls, finish)


@given(PROSE, st.text("ab <", min_size=1, max_size=3), CUTS)
def test_a_stop_string_cuts_where_partition_does(text, stop, cuts):
    assert read(text, cuts, OutputRules(stop=[stop]))[1] == text.partition(stop)[0]
