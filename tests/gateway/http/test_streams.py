import asyncio
import json
import socket

import openai
import pytest

from chiasm.runtime.errors import InvalidRequest, Unavailable
from tests.support.processes import wait_until
from tests.support.replies import CHAT, HELLO, answer, error_of, events, said


def test_no_usage_chunk_unless_it_is_asked_for(smol):
    *chunks, done = events(smol.http.post(CHAT, json={"messages": HELLO, "stream": True}))
    assert done == "[DONE]"
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1


@pytest.mark.parametrize("group", [1, 2, 1000])
def test_characters_that_span_tokens_are_held_until_whole(smol, group):
    text = "😀 né\u2028e 한글"
    smol.decoder.says(text, group=group)
    assert said(smol) == answer(text)


@pytest.mark.parametrize("group", [1, 1000])
@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"stop": "o th"}, "one tw"),
        ({"stop": ["three", "two"]}, "one "),
        ({"stop": ["two!", "", "first."]}, "one two three first"),
        ({"stop": "two", "include_stop_str_in_output": True}, "one two"),
        ({"stop": "e", "min_tokens": 1}, "one two thr"),
    ],
)
def test_stop_strings(smol, fields, content, group):
    smol.decoder.says("one two three first", group=group)
    assert said(smol, **fields) == answer(content)


def test_a_stop_string_cancels_the_decoders_work(smol):
    smol.decoder.says("one two three", then=asyncio.Event().wait)
    assert smol.chat(*HELLO, stop="two").usage.completion_tokens == 2
    wait_until(lambda: smol.decoder.num_active == 0)


def test_aria_stops_on_its_plain_text_marker(scripted):
    aria = scripted("aria")
    aria.decoder.says("a <|im b <|im_end|>\n<|im_start|>user")
    assert said(aria) == answer("a <|im b ")


def test_each_choice_has_its_own_state_and_seed(k25):
    k25.decoder.says("a</think>one STOP two", "still thinking", "</think>S")
    assert sorted(said(k25, n=3, stop="STOP", seed=7), key=str) == [
        answer("S"),
        answer("one ", reasoning="a"),
        answer(reasoning="still thinking"),
    ]
    assert (k25.decoder.starts[0].num_choices, k25.decoder.starts[0].sampling.seed) == (3, 7)


@pytest.mark.parametrize("logprob", [float("-inf"), float("nan")])
@pytest.mark.parametrize("count", [0, 20])
def test_logprobs_are_json_numbers(smol, logprob, count):
    smol.decoder.says("é", logprob=logprob)
    said(smol, logprobs=True, top_logprobs=count)
    steps = smol.chat(*HELLO, logprobs=True, top_logprobs=count).choices[0].logprobs.content
    assert {(step.logprob, len(step.top_logprobs)) for step in steps} == {(-9999.0, count)}
    assert b"".join(bytes(step.bytes) for step in steps).startswith("é".encode())


@pytest.mark.parametrize(
    ("error", "status"), [(InvalidRequest("no"), 400), (Unavailable("no"), 503)]
)
def test_a_failure_before_the_first_token_is_a_real_status(smol, error, status):
    smol.decoder.says("", then=error)
    response = smol.http.post(CHAT, json={"messages": HELLO, "stream": True})
    assert error_of(response, status)["message"] == "no"
    assert ("retry-after" in response.headers) == (status == 503)


@pytest.mark.parametrize("error", [Unavailable("aborted"), RuntimeError("a bug")])
def test_a_failure_in_a_stream_is_an_error_event(smol, error):
    smol.decoder.says("one two", then=error)
    finishes = []
    with pytest.raises(openai.APIError, match=r"aborted|failed"):
        finishes.extend(chunk.choices[0].finish_reason for chunk in smol.chat(*HELLO, stream=True))
    assert finishes == [None] * 3


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_generation(smol, stream):
    smol.decoder.says("one", then=asyncio.Event().wait)
    body = json.dumps({"messages": HELLO, "stream": stream})
    with socket.create_connection(("127.0.0.1", smol.port)) as client:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_until(lambda: smol.decoder.num_active == 1)
    wait_until(lambda: smol.decoder.num_active == 0)
    wait_until(lambda: smol.metric("chiasm_budget_used") == 0)
