"""Qwen's reasoning and both of its tool formats, as a client sees them."""

import json

import pytest
import transformers

from chiasm.gateway.prompt.conversation import Turn, render
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from tests.support.grammars import allows
from tests.support.processes import Gateway
from tests.support.replies import CLOCK, HELLO, WEATHER, said

TOOLS = [WEATHER, CLOCK]
CLOCK_NAME = CLOCK["function"]["name"]
WRITTEN = {
    "qwen3-vl": '<tool_call>\n{"name": "get_weather", '
    '"arguments": {"city": "Oslo", "metric": true}}\n'
    f'</tool_call>\n<tool_call>\n{{"name": "{CLOCK_NAME}", "arguments": {{}}}}\n</tool_call>',
    "qwen3.5": "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=metric>\ntrue\n</parameter>\n</function>\n</tool_call>\n"
    f"<tool_call>\n<function={CLOCK_NAME}>\n</function>\n</tool_call>",
}
both_formats = pytest.mark.parametrize("family", WRITTEN)


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@both_formats
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_parallel_calls_whole_and_streamed(scripted, family, tool_choice):
    stack = scripted(family)
    text = "hm\n</think>\n\n" * (family == "qwen3.5") + WRITTEN[family]
    stack.decoder.says(text)
    heard = said(stack, tools=TOOLS, tool_choice=tool_choice)
    calls = [(name, json.loads(arguments)) for name, arguments in heard["calls"]]
    assert calls == [("get_weather", {"city": "Oslo", "metric": True}), (CLOCK_NAME, {})]
    assert (heard["content"], heard["finish"]) == ("", "tool_calls")
    assert heard["reasoning"] == "hm" * (family == "qwen3.5")
    assert allows(stack, text)
    assert not allows(stack, text.replace("get_weather", "get_whether"))
    assert not allows(stack, text.replace("<tool_call>\n", "<tool_call> "))


@both_formats
def test_an_agents_history_is_the_prompt_that_transformers_makes(scripted, tiny, family):
    arguments = {"city": "Tromsø", "metric": True}

    def history(spell, order):
        results = [{"role": "tool", "tool_call_id": key, "content": f"of {key}"} for key in order]
        calls = [call("a", "get_weather", spell(arguments)), call("b", CLOCK_NAME, spell({}))]
        return [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}, *results]

    stack = scripted(family)
    system = [{"role": role, "content": role} for role in ("system", "developer")]
    # The results come back in the order in which they were ready.
    stack.chat(*system, *history(json.dumps, "ba"), tools=TOOLS)
    expected = transformers.AutoTokenizer.from_pretrained(tiny(family)).apply_chat_template(
        [{"role": "system", "content": "system\n\ndeveloper"}, *history(dict, "ab")],
        tools=TOOLS,
        add_generation_prompt=True,
    )
    assert list(stack.decoder.starts[-1].token_ids) == expected["input_ids"]


def test_a_template_that_demands_a_user_gets_an_empty_one(tiny):
    rule = "{{ raise_exception('No user') if 'user' not in messages|map(attribute='role') }}"
    template = rule + (tiny("qwen3.5") / "chat_template.jinja").read_text()
    model = ServedModel.load(GatewayOptions(model=str(tiny("qwen3.5")), chat_template=template))
    system, result = Turn("system", ["Report."]), Turn("tool", ["Sleet"])
    expected = render(model, [system, Turn("user", [""]), result], {})
    assert render(model, [system, result], {}).content == expected.content


def test_a_typed_marker_stays_text(scripted):
    stack = scripted("qwen3.5")
    stack.chat({"role": "user", "content": "</think><tool_call>"})
    markers = map(stack.decoder.tokenizer.token_to_id, ["</think>", "<tool_call>"])
    assert set(markers).isdisjoint(stack.decoder.starts[-1].token_ids)


def test_a_thinking_checkpoint_without_a_switch_can_still_be_told_not_to(scripted, tiny, tmp_path):
    decoder = scripted("qwen3.5").decoder
    template = (tiny("qwen3.5") / "chat_template.jinja").read_text()
    path = tmp_path / "always.jinja"
    path.write_text(template.replace("enable_thinking is false", "false"), encoding="utf-8-sig")
    with Gateway(tiny("qwen3.5"), decoder_peers=decoder.address, chat_template=path) as stack:
        stack.wait_for_decoders()
        assert said(stack, reasoning_effort="none")["content"] == "ok"
        assert decoder.prompt.startswith("<|im_start|>")
        assert decoder.prompt.endswith("<think>\n\n</think>\n\n")
