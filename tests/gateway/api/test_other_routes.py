"""/v1/responses, /v1/completions and /tokenize."""

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.responses import Response, ResponseStreamEvent

from chiasm.runtime.errors import Unavailable
from tests.support.photos import data_url, noise, user
from tests.support.replies import CLOCK, HELLO, WEATHER, error_of, events, kimi_calls

RESPONSES, COMPLETIONS = "/v1/responses", "/v1/completions"
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CALLS = [("get_weather", '{"city": "Oslo"}'), ("get_time", "{}")]


def summary(response):
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


@pytest.mark.parametrize("group", [1, 4, 1000])
def test_a_response_streamed_and_not(k25, group):
    k25.decoder.says(f"one two</think>Let me see.{kimi_calls(*CALLS)}", group=group)
    body = {"input": "Hello", "tools": FLAT_TOOLS, "top_logprobs": 1}
    expected = [("reasoning", "one two"), ("message", "Let me see."), *CALLS]
    whole = Response.model_validate(k25.http.post(RESPONSES, json=body).json())
    assert (summary(whole), whole.status) == (expected, "completed")
    assert whole.usage.output_tokens_details.reasoning_tokens == 3

    stream = list(
        map(EVENT.validate_python, events(k25.http.post(RESPONSES, json=body | {"stream": True})))
    )
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert (stream[0].type, stream[-1].type) == ("response.created", "response.completed")
    assert summary(stream[-1].response) == expected
    for index, (_, text) in enumerate(expected):
        deltas = (e.delta for e in stream if e.type.endswith(".delta") and e.output_index == index)
        assert "".join(deltas) == text
    with k25.client.responses.stream(model=k25.model, **body) as helper:
        assert helper.get_final_response().output_text == "Let me see."


def test_a_responses_conversation_is_the_chat_conversation(k25):
    k25.decoder.says(f"hm</think>Wait.{kimi_calls(*CALLS)}")
    image = noise((56, 56))
    picture = {"type": "input_image", "image_url": data_url(image), "detail": "auto"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Where?"}, picture]}
    options = {"model": k25.model, "instructions": "Be brief.", "tools": FLAT_TOOLS}
    first = k25.client.responses.create(input=[question], **options)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(first.output[2:], ["rain", [picture]], strict=True)
    ]
    k25.client.responses.create(input=[question, *first.output, *results], **options)

    opening = [{"role": "system", "content": "Be brief."}, user("Where?", image)]
    turn = k25.chat(*opening, tools=[WEATHER, CLOCK], max_tokens=None).choices[0].message
    results = [
        user(part) | {"role": "tool", "tool_call_id": call.id}
        for call, part in zip(turn.tool_calls, ["rain", image], strict=True)
    ]
    k25.chat(*opening, turn, *results, tools=[WEATHER, CLOCK])
    starts = k25.decoder.starts
    assert (starts[1].token_ids, starts[1].spans) == (starts[3].token_ids, starts[3].spans)
    assert len(starts[1].spans) == 2


def test_a_response_cut_off_is_incomplete(k25):
    k25.decoder.says("one two three")
    response = k25.client.responses.create(model=k25.model, input="Hi", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert summary(response) == [("reasoning", "one two")]


def test_a_failure_in_a_responses_stream_makes_the_client_raise(k25):
    k25.decoder.says("one", then=Unavailable("lost"))
    with pytest.raises(openai.APIError, match="lost"):
        list(k25.client.responses.create(model=k25.model, input="Hi", stream=True))


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "r"},
        {"background": True},
        {"prompt": {"id": "p"}},
    ],
    ids=str,
)
def test_what_responses_cannot_do_without_storage_or_at_all_is_refused(k25, fields):
    assert [error_of(k25.http.post(RESPONSES, json={"input": "Hi"} | fields))["param"]] == [*fields]


def test_completions_take_a_raw_prompt(smol):
    smol.decoder.says(" two three")
    body = {"prompt": "one<end_of_utterance>", "logprobs": 1, "stop": " three"}
    (choice,) = Completion.model_validate(smol.http.post(COMPLETIONS, json=body).json()).choices
    assert (choice.text, choice.finish_reason) == (" two", "stop")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" two", " three"], [0, 4])
    (start,) = smol.decoder.starts
    assert start.token_ids[-1] == smol.decoder.end_token
    assert not start.sampling.HasField("max_tokens")
    assert smol.http.post("/tokenize", json=body).json()["tokens"] == start.token_ids


def test_completions_in_a_batch_streamed_with_echo(smol):
    smol.decoder.says(" two")
    prompts = ["one", smol.decoder.tokenizer.encode("first").ids]
    options = {"n": 2, "echo": True, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = smol.client.completions.create(model=smol.model, prompt=prompts, **options)
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["one two", "one two", "first two", "first two"]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (2, 8)


@pytest.mark.parametrize("prompt", ["", [], [10**6], [1, "a"], 5, None], ids=repr)
def test_a_bad_raw_prompt_is_refused(smol, prompt):
    assert error_of(smol.http.post(COMPLETIONS, json={"prompt": prompt}))["param"] == "prompt"


def test_tokenize_counts_images_without_encoding(k25):
    body = {"messages": [*HELLO, user(noise((640, 480), 99))], "tools": [WEATHER]}
    with k25.encoder.growth("chiasm_encoded_units_total") as encoded:
        count = k25.http.post("/tokenize", json=body).json()["count"]
        assert encoded() == 0
    assert count == k25.chat(*body["messages"], tools=[WEATHER]).usage.prompt_tokens > 414
