"""/v1/messages, through Anthropic's own client."""

import base64
import json

import anthropic
import pytest

from chiasm.runtime.errors import RequestError
from tests.support.documents import file_part, pdf
from tests.support.grammars import allows
from tests.support.photos import file_of, noise, user
from tests.support.processes import Gateway
from tests.support.replies import HELLO, WEATHER, kimi_calls

OSLO = {"city": "Oslo", "metric": True}
TOOL = {
    "name": "get_weather",
    "description": "The weather now.",
    "input_schema": WEATHER["function"]["parameters"],
}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def client(stack, key="none"):
    return anthropic.Anthropic(base_url=stack.url, api_key=key, max_retries=0)


def message(stack, **fields):
    """The message, which must be the same streamed and not."""

    def gist(reply):
        blocks = [block.model_dump(exclude_none=True, exclude={"id"}) for block in reply.content]
        return blocks, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens

    fields = {"model": stack.model, "max_tokens": 200, "messages": HELLO} | fields
    raw = client(stack).messages.with_raw_response.create(**fields)
    whole = anthropic.types.Message.model_validate(json.loads(raw.read()))
    with client(stack).messages.stream(**fields) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole


def block(kind, file, media_type):
    data = base64.b64encode(file).decode()
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}


def test_text_stop_sequences_and_the_limit(k25):
    k25.decoder.says("one two three")
    reply = message(k25)
    assert (reply.content[0].text, reply.stop_reason) == ("one two three", "end_turn")
    assert k25.decoder.prompt.endswith("<think></think>")  # it thinks only when asked to
    reply = message(k25, stop_sequences=["two"])
    assert (reply.content[0].text, reply.stop_sequence) == ("one ", "two")
    assert message(k25, max_tokens=1).stop_reason == "max_tokens"


@pytest.mark.parametrize("group", [1, 1000])
def test_reasoning_text_and_parallel_calls(k25, group):
    calls = kimi_calls(*[("get_weather", json.dumps(OSLO))] * 2)
    k25.decoder.says(f"hm</think>Looking.{calls}", group=group)
    reply = message(k25, tools=[TOOL], thinking=THINKING)
    reasoning, text, first, second = reply.content
    assert (reasoning.thinking, text.text, reply.stop_reason) == ("hm", "Looking.", "tool_use")
    assert (first.name, first.input, second.input) == ("get_weather", OSLO, OSLO)
    assert first.id != second.id
    message(k25, tools=[TOOL], tool_choice={"type": "tool", "name": "get_weather"})
    assert allows(k25, kimi_calls(("get_weather", json.dumps(OSLO))))
    assert not any(allows(k25, text) for text in ("Text.", calls))


def test_a_coding_agents_request_gives_the_chat_routes_prompt(k25):
    screenshot, report = noise((56, 56)), pdf("One", "Two")
    cached = {"cache_control": {"type": "ephemeral"}}
    result = [{"type": "text", "text": "rain"}, block("image", file_of(screenshot), "image/png")]
    document = block("document", report, "application/pdf") | {"detail": "low"}
    fields = {
        "model": k25.model,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e3;"},
            {"type": "text", "text": "Be brief.", **cached},
        ],
        "tools": [TOOL | cached],
        "thinking": THINKING,
        "messages": [
            {"role": "user", "content": [document, {"type": "text", "text": "Weather?"}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "I must look.", "signature": "abc"},
                    {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": OSLO},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": result}],
            },
        ],
    }
    options = {"max_tokens": 64000, "metadata": {"user_id": "1"}, "betas": ["any-2025-01-01"]}
    with client(k25).beta.messages.stream(**fields, **options) as stream:
        usage = stream.get_final_message().usage
    call = {"id": "a", "function": {"name": "get_weather", "arguments": json.dumps(OSLO)}}
    k25.chat(
        {"role": "system", "content": "Be brief."},
        user(file_part(report, detail="low", filename=""), "Weather?"),
        {"role": "assistant", "reasoning": "I must look.", "tool_calls": [call]},
        user("rain", screenshot) | {"role": "tool", "tool_call_id": "a"},
        tools=[WEATHER],
    )
    ours, chats = k25.decoder.starts
    assert (ours.token_ids, len(ours.spans)) == (chats.token_ids, 3)
    count = client(k25).messages.count_tokens(**fields).input_tokens
    assert count == usage.input_tokens == len(ours.token_ids)


def test_a_last_assistant_message_is_continued(smol):
    message(smol, messages=[*HELLO, {"role": "assistant", "content": "The answer is"}])
    assert smol.decoder.prompt.endswith("The answer is")


def test_errors_are_in_anthropics_form(smol):
    long = [{"role": "user", "content": "word " * 9000}]
    built_in = [{"type": "bash_20250124", "name": "bash"}]
    for fields, kind, words in [
        ({"messages": long}, "invalid_request_error", "prompt is too long"),
        ({"tools": built_in}, "invalid_request_error", "input_schema"),
        ({"model": "other"}, "not_found_error", "other"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
            message(smol, **fields)
        assert refusal.value.body["error"]["type"] == kind
        assert refusal.value.request_id
    smol.decoder.says("one two", then=RequestError("It broke."))
    with (
        client(smol).messages.stream(model=smol.model, max_tokens=9, messages=HELLO) as stream,
        pytest.raises(anthropic.APIStatusError, match="api_error"),
    ):
        stream.until_done()


def test_the_key_goes_in_x_api_key(smol):
    with Gateway(smol.model, decoder_peers=smol.decoder.address, api_key="secret") as stack:
        stack.wait_for_decoders()
        assert [model.id for model in client(stack, "secret").models.list()] == [smol.model]
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            message(stack)
