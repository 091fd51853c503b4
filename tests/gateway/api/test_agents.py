"""What agents need: tool loops, hints that do no harm, and streams that proxies keep open."""

import pytest

from chiasm import __version__
from tests.support.agents import LIBRARIES
from tests.support.processes import Gateway
from tests.support.replies import CHAT, HELLO, error_of, events, kimi_calls

pytestmark = pytest.mark.slow

OSLO = '{"city": "Oslo"}'
TURNS = {
    "smolvlm": [f'<tool_call>{{"name": "get_weather", "arguments": {OSLO}}}</tool_call>', "Wet."],
    "kimi-k2.5": ["hm</think>" + kimi_calls(("get_weather", OSLO)), "</think>Wet."],
}


@pytest.mark.parametrize("family", TURNS)
@pytest.mark.parametrize("loop", LIBRARIES)
async def test_a_tool_loop_on_the_librarys_defaults(scripted, family, loop):
    stack = scripted(family)
    stack.decoder.says(*TURNS[family])
    assert await loop(stack) == (["Oslo"], "Wet.")
    assert "It rains." in stack.decoder.prompt


def test_hints_that_the_model_cannot_use_are_named(smol):
    hints = {"reasoning_effort": "low", "verbosity": "low"}
    reply = smol.http.post(CHAT, json={"messages": HELLO} | hints)
    assert reply.json()["choices"][0]["message"]["content"] == "ok"
    assert set(reply.headers["x-chiasm-ignored"].split(", ")) == set(hints)


def test_without_storage_a_reference_is_refused_with_what_to_do(smol):
    assert (
        smol.http.post("/v1/responses", json={"input": "A", "store": True}).json()["store"] is False
    )
    reference = {"input": [{"type": "item_reference", "id": "msg_1"}]}
    for body in (reference, {"input": "A", "previous_response_id": "resp_1"}):
        assert "--data-dir" in error_of(smol.http.post("/v1/responses", json=body))["message"]


def test_a_waiting_stream_is_kept_alive_and_an_early_failure_keeps_its_status(smol):
    options = {"decoder_peers": smol.decoder.address, "sse_keep_alive_interval": 0.5}
    with Gateway(smol.model, **options) as stack:
        stack.wait_for_decoders()
        smol.decoder.says("ok", delay_s=2)
        body = {"messages": HELLO, "stream": True}
        reply = stack.http.post(CHAT, json=body)
        assert reply.text.startswith(": keep-alive\n\n: keep-alive\n\n")
        assert ": server-timing: prefill" in reply.text
        assert events(reply)[-1] == "[DONE]"
        chunks = stack.chat(*HELLO, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ok"
        too_long = stack.http.post(CHAT, json=body | {"max_tokens": 10**6})
        assert error_of(too_long)["code"] == "context_length_exceeded"


def test_version_openapi_and_detokenize(smol):
    assert smol.http.get("/version").json() == {"version": __version__}
    document = smol.http.get("/openapi.json").json()
    assert {CHAT, "/v1/messages", "/v1/responses", "/detokenize"} <= document["paths"].keys()
    text = "Tromsø 日本 <b>"
    body = {"prompt": text, "add_special_tokens": False}
    tokens = smol.http.post("/tokenize", json=body).json()["tokens"]
    assert smol.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert error_of(smol.http.post("/detokenize", json={"tokens": [10**9]}))["param"] == "tokens"
