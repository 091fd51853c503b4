import json

import pytest

from tests.support.checkpoints import FAMILY_NAMES
from tests.support.grammars import allows
from tests.support.photos import noise, user
from tests.support.processes import Gateway
from tests.support.replies import CHAT, CLOCK, HELLO, WEATHER, answer, error_of, kimi_calls, said

OSLO = '{"city": "Oslo", "metric": true}'
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "w", "schema": WEATHER["function"]["parameters"]},
}
NAMED = {"type": "function", "function": {"name": "get_weather"}}


@pytest.mark.parametrize("group", [1, 1000])
def test_kimi_k25s_reasoning_is_split_and_counted(k25, group):
    k25.decoder.says("one two</think>three", group=group)
    assert said(k25) == answer("three", reasoning="one two")
    reply = k25.chat(*HELLO)
    assert reply.choices[0].message.reasoning_content == "one two"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3
    assert reply.usage.completion_tokens == 5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("◁think▷hm◁ ◁/think▷yes", answer("yes", reasoning="hm◁ ")),
        ("It writes ◁think▷ first", answer("It writes ◁think▷ first")),
        ("◁thin", answer("◁thin")),
    ],
)
def test_kimi_vls_markers_are_matched_as_text_whatever_the_guess(scripted, text, expected):
    stack = scripted("kimi-vl")
    stack.decoder.says(text)
    assert said(stack) == expected


def test_a_stop_string_in_reasoning_is_passed_over(k25):
    k25.decoder.says("a. b.</think>c. d.")
    assert said(k25, stop=".") == answer("c", reasoning="a. b.")


def test_a_limit_in_reasoning_leaves_no_content(k25):
    k25.decoder.says("one two three</think>x")
    assert said(k25, max_tokens=2) == answer(reasoning="one two", finish="length")


@pytest.mark.parametrize(
    "off",
    [
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
    ],
    ids=str,
)
def test_thinking_off_drives_template_parser_and_grammar(k25, off):
    k25.decoder.says(OSLO)
    assert said(k25, response_format=SCHEMA, **off) == answer(OSLO)
    assert k25.decoder.prompt.endswith("<think></think>")
    assert allows(k25, OSLO)
    assert not allows(k25, f"hm</think>{OSLO}")


def test_thinking_settings_that_disagree_are_refused(k25):
    body = {"messages": HELLO, "thinking": {"type": "enabled"}, "reasoning_effort": "none"}
    assert "disagree" in error_of(k25.http.post(CHAT, json=body))["message"]


def test_reasoning_is_free_and_the_answer_is_not(k25):
    said(k25, response_format=SCHEMA)
    assert allows(k25, f"any {{ text</think>{OSLO}")
    assert not allows(k25, "any text</think>any text")
    assert not allows(k25, "any text")


@pytest.mark.parametrize(
    ("parser", "may_think", "splits"),
    [("auto", True, True), ("none", False, False)],
)
def test_kimi_vl_may_think_whatever_its_name_and_keeps_to_a_schema(
    scripted, parser, may_think, splits
):
    decoder = scripted("kimi-vl").decoder
    options = {"decoder_peers": decoder.address, "reasoning_parser": parser}
    with Gateway(scripted("kimi-vl").model, **options) as stack:
        stack.decoder = decoder
        stack.wait_for_decoders()
        decoder.says("◁think▷a◁/think▷b")
        assert (said(stack)["content"] == "b") == splits
        said(stack, response_format=SCHEMA)
        assert allows(stack, OSLO)
        assert allows(stack, f"◁think▷a◁/think▷{OSLO}") == may_think
        assert not allows(stack, "plain words")
        assert not allows(stack, "◁think▷a◁/think▷plain words")
        if may_think:  # its template has no switch, so the grammar is the switch
            said(stack, thinking={"type": "disabled"})
            assert allows(stack, "plain words")
            assert not allows(stack, "◁think▷a◁/think▷b")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_in_history_reaches_the_template(k25, name):
    call = {"id": "a", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
    turn = {"role": "assistant", name: "I need the time.", "tool_calls": [call]}
    said(k25, messages=[*HELLO, turn, {"role": "tool", "tool_call_id": "a", "content": "noon"}])
    assert "<think>I need the time.</think>" in k25.decoder.prompt


@pytest.mark.parametrize("group", [1, 3, 100_000])
def test_parallel_calls(k25, group):
    long = json.dumps({"city": 'é\\"' * 700})
    calls = [["get_weather", OSLO], ["get_time", ""], ["get_weather", long]]
    k25.decoder.says(f"hm</think>Let me look.{kimi_calls(*calls)}", group=group)
    calls[1][1] = "{}"
    assert said(k25, tools=[WEATHER, CLOCK], stop="Oslo") == answer(
        "Let me look.", "hm", calls, "tool_calls"
    )
    assert allows(k25, f"hm</think>Let me look.{kimi_calls(*calls[:2])}")


def test_a_call_ends_reasoning_and_ids_are_unique(k25):
    k25.decoder.says("hm" + kimi_calls(("get_time", "{}"), ("get_time", "{}")))
    assert said(k25, tools=[CLOCK]) == answer("", "hm", [["get_time", "{}"]] * 2, "tool_calls")
    messages = [k25.chat(*HELLO, tools=[CLOCK], max_tokens=99).choices[0].message for _ in range(2)]
    assert len({call.id for message in messages for call in message.tool_calls}) == 4
    assert messages[0].content is None
    assert len(said(k25, tools=[CLOCK], parallel_tool_calls=False)["calls"]) == 1


def test_a_call_cut_off_by_the_limit_says_length(k25):
    text = "</think>" + kimi_calls(("get_weather", OSLO))
    k25.decoder.says(text)
    limit = len(k25.decoder.tokenizer.encode(text[: text.index("Oslo")]).ids)
    result = said(k25, tools=[WEATHER], max_tokens=limit)
    assert result == answer(calls=[["get_weather", '{"city": "']], finish="length")


def test_every_tool_choice_on_kimi_k25(k25):
    weather, clock = kimi_calls(("get_weather", OSLO)), kimi_calls(("get_time", "{}"))
    both = kimi_calls(("get_time", "{}"), ("get_weather", OSLO))
    wrong = kimi_calls(("get_weather", '{"city": "Rome"}'))
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    candidates = ["Text.", OSLO, weather, clock, both, wrong]
    for fields, allowed in [
        ({"tool_choice": "required"}, [weather, clock, both]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [weather, clock]),
        ({"tool_choice": NAMED}, [weather]),
        ({"tool_choice": only_clock}, ["Text.", OSLO, clock]),
        ({"tools": [strict, CLOCK]}, ["Text.", OSLO, weather, clock, both]),
        ({"response_format": SCHEMA}, [OSLO, weather, clock, both, wrong]),
    ]:
        said(k25, **{"tools": [WEATHER, CLOCK]} | fields)
        assert [text for text in candidates if allows(k25, f"hm</think>{text}")] == allowed, fields
        assert not allows(k25, f"{wrong}</think>{allowed[0]}")  # no call slips out of the reasoning

    said(k25, tools=[WEATHER], tool_choice="none")
    assert not k25.decoder.starts[-1].sampling.logit_bias  # which speculation would refuse
    assert allows(k25, "hm</think>Text.")
    assert not allows(k25, f"hm</think>Text.{weather}")


def test_kimi_k25_has_its_tools_declared_in_typescript(k25):
    parameters = {
        "type": "object",
        "properties": {
            "units": {"type": "string", "enum": ["c", "f"], "default": "c"},
            "days": {"type": "integer", "minimum": 1, "description": "How far\nahead"},
            "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
        },
        "required": ["places"],
        "$defs": {
            "Place": {"type": "object", "properties": {"name": {"type": ["string", "null"]}}}
        },
    }
    forecast = {"name": "forecast", "description": "Looks ahead.", "parameters": parameters}
    said(k25, tools=[{"type": "function", "function": forecast}, CLOCK])
    assert k25.decoder.prompt.startswith(
        "<|im_system|>tool_declare<|im_middle|># Tools\n\n## functions\nnamespace functions {\n"
        "interface Place {\n  name?: string | null\n}\n"
        "// Looks ahead.\n"
        "type forecast = (_: {\n"
        "  places: Array<Place>,\n"
        "  // How far\n  // ahead\n  // minimum: 1\n  days?: number,\n"
        '  // Default: "c"\n  units?: "c" | "f"\n'
        "}) => any;\n"
        "type get_time = (_: {}) => any;\n}\n<|im_end|>"
    )


def history(*ids):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in zip(
            ids, ["get_weather", "get_time"], [OSLO, ""], strict=True
        )
    ]
    return [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[1], "content": "noon"},
        user("rain", noise((56, 56)), detail="low") | {"role": "tool", "tool_call_id": ids[0]},
    ]


def test_foreign_call_ids_are_rewritten_for_kimi_k25(k25):
    said(
        k25, messages=[*HELLO, *history("toolu_1", "functionsget_time1"), *history("toolu_1", "b")]
    )
    prompt = k25.decoder.prompt
    assert kimi_calls(("get_weather", OSLO), ("get_time", "{}")) in prompt
    assert "<|tool_call_begin|>functions.get_time:3<" in prompt
    assert [part.partition("\n")[0] for part in prompt.split("## Return of ")[1:]] == [
        "functions.get_time:1",
        "functions.get_weather:0",
        "functions.get_time:3",
        "functions.get_weather:2",
    ]


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_calls_results_and_their_images_reach_every_familys_prompt(scripted, family):
    stack = scripted(family)
    said(stack, messages=[*HELLO, *history("a", "b")], tools=[WEATHER, CLOCK], tool_choice="none")
    assert all(text in stack.decoder.prompt for text in (OSLO, "get_time", "noon", "rain"))
    assert len(stack.decoder.starts[-1].spans) == 1


@pytest.mark.parametrize("family", ["kimi-vl", "aria", "smolvlm"])
def test_other_families_call_through_the_grammar(scripted, family):
    stack = scripted(family)
    echo = {"type": "function", "function": {"name": "echo", "parameters": {"type": "object"}}}
    arguments = json.dumps({"text": 'a \\" }</tool_call> <|im_end|>'})
    text = f'<tool_call>{{"name": "echo", "arguments": {arguments}}}</tool_call>'
    stack.decoder.says(text)
    result = said(stack, tools=[echo, WEATHER], tool_choice="required")
    assert result == answer(calls=[["echo", arguments]], finish="tool_calls")
    assert allows(stack, text)
    assert not allows(stack, "Text.")
    assert "The weather now." in stack.decoder.prompt

    stack.decoder.says(f"Let me see. {text}")
    result = said(stack, tools=[echo, WEATHER])
    assert (result["content"].strip(), result["calls"]) == ("Let me see.", [["echo", arguments]])
    assert all(allows(stack, words) for words in ("Text.", text, f"Let me see. {text}"))
    assert not allows(stack, text.replace("echo", "other"))
    assert "The weather now." in stack.decoder.prompt


def test_kimi_may_write_arguments_in_the_order_that_its_prompt_shows(k25):
    keys = {name: {"type": "string"} for name in ("query", "page", "colour")}
    parameters = {"type": "object", "properties": keys, "required": ["query"]}
    tool = {"type": "function", "function": {"name": "find", "parameters": parameters}}
    said(k25, tools=[tool], tool_choice="required")
    shown = sorted(keys, key=k25.decoder.prompt.index)
    assert shown != list(keys)
    assert allows(k25, "</think>" + kimi_calls(("find", json.dumps(dict.fromkeys(shown, "a")))))


def test_one_tools_look_ahead_is_named_in_a_header_and_the_rest_holds(k25):
    email = {"type": "string", "pattern": r"^(?!\.)[\w.]+@\w+$"}  # as Zod writes one
    parameters = {"type": "object", "properties": {"to é": email}, "required": ["to é"]}
    tool = {"type": "function", "function": {"name": "mail", "parameters": parameters}}
    body = {"messages": HELLO, "tools": [tool], "tool_choice": "required"}
    for stream in (False, True):
        assert k25.http.post(CHAT, json=body | {"stream": stream}).headers[
            "x-chiasm-unenforced"
        ] == ("tools[0].function.parameters#/properties/to%20%C3%A9/pattern")
    assert allows(k25, "</think>" + kimi_calls(("mail", '{"to é": "a@b"}')))
    assert not allows(k25, "</think>" + kimi_calls(("mail", '{"to é": 1}')))
    tool["function"]["strict"] = True
    assert error_of(k25.http.post(CHAT, json=body))["param"] == "tools[0].function.parameters"
