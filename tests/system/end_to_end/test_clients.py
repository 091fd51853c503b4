"""The official client and LangChain, against the real engine."""

import json
from functools import partial
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI

from tests.support.checkpoints import FAMILY_NAMES
from tests.support.photos import data_url, noise, photo, user
from tests.support.references import kimi_tiktoken
from tests.support.replies import CHAT, CLOCK, HELLO, WEATHER, error_of

pytestmark = pytest.mark.engine

CAT = user(photo("chelsea"), "What animal is this?", detail="low")
SCHEMA = WEATHER["function"]["parameters"]
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}


class Sighting(pydantic.BaseModel):
    """An animal in a photo."""

    animal: Literal["dog", "cat", "horse"]


def test_parse_and_the_streaming_helper(stack):
    options = {"model": stack.model, "messages": [CAT], "temperature": 0, "max_tokens": 60}
    parsed = stack.client.chat.completions.parse(response_format=Sighting, **options)
    assert parsed.choices[0].message.parsed == Sighting(animal="cat")
    tools = {"tools": [openai.pydantic_function_tool(Sighting)]}
    tools["tool_choice"] = {"type": "function", "function": {"name": "Sighting"}}
    with stack.client.chat.completions.stream(**tools, **options) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Sighting)


async def test_the_async_client(stack):
    picture = {"type": "input_image", "image_url": data_url(photo("chelsea")), "detail": "low"}
    question = [
        {
            "role": "user",
            "content": [picture, {"type": "input_text", "text": "What animal is this?"}],
        }
    ]
    options = {"model": stack.model, "temperature": 0}
    async with stack.async_client() as client:
        parsed = await client.responses.parse(input=question, text_format=Sighting, **options)
        async with client.responses.stream(
            input=question, text_format=Sighting, **options
        ) as stream:
            streamed = await stream.get_final_response()
        chat = client.chat.completions.stream(messages=[CAT], response_format=Sighting, **options)
        async with chat as stream:
            final = await stream.get_final_completion()
        text = await client.completions.create(prompt="1, 2, 3, 4,", max_tokens=2, **options)
    assert parsed.output_parsed == streamed.output_parsed == final.choices[0].message.parsed
    assert parsed.output_parsed == Sighting(animal="cat")
    assert text.choices[0].text == " 5"


def test_langchain(stack):
    options = {"base_url": f"{stack.url}/v1", "api_key": "none", "model": stack.model}
    chat = ChatOpenAI(**options, temperature=0, max_tokens=8, stream_usage=True)
    reply = chat.invoke([CAT])
    assert "cat" in reply.content
    assert reply.usage_metadata["output_tokens"] == 8
    assert "".join(chunk.content for chunk in chat.stream([CAT])) == reply.content
    chat = ChatOpenAI(**options, temperature=0, max_tokens=60)
    assert chat.with_structured_output(Sighting).invoke([CAT]) == Sighting(animal="cat")
    (call,) = chat.bind_tools([Sighting], tool_choice="Sighting").invoke([CAT]).tool_calls
    assert Sighting(**call["args"])


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_schemas_and_forced_calls_hold_even_for_random_weights(tiny_stack, family):
    stack, message = tiny_stack(family), user(noise((56, 56)), detail="low")
    options = {"temperature": 1, "seed": 1, "n": 3, "max_tokens": 400, "reasoning_effort": "none"}
    for choice in stack.chat(message, response_format=FORMAT, **options).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    tools = {"tools": [WEATHER, CLOCK], "tool_choice": "required", "parallel_tool_calls": False}
    for choice in stack.chat(message, **tools, **options).choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        schema = {"get_weather": SCHEMA, "get_time": {"const": {}}}[call.function.name]
        jsonschema.validate(json.loads(call.function.arguments), schema)


@pytest.mark.models
def test_the_grammar_takes_over_after_free_reasoning(tiny_stack, tiny):
    stack = tiny_stack("kimi-k2.5")
    end = kimi_tiktoken(tiny("kimi-k2.5")).encode_single_token("</think>")
    # Random weights need a nudge to end reasoning at all.
    options = {"temperature": 1, "seed": 2, "n": 6, "logit_bias": {end: 8}, "max_tokens": 1500}
    choices = stack.chat(*HELLO, response_format=FORMAT, **options).choices
    assert max(len(getattr(choice.message, "reasoning", "")) for choice in choices) > 10
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize("family", ["kimi-k2.5"])
@pytest.mark.parametrize("answer", [{}, {"structured_outputs": {"choice": ["yes", "no"]}}])
def test_reasoning_ends_at_its_budget(tiny_stack, tiny, family, answer):
    budget = {"thinking": {"type": "enabled", "budget_tokens": 5}}
    (choice,) = tiny_stack(family).chat(*HELLO, extra=budget | answer).choices
    (end,) = kimi_tiktoken(tiny(family)).encode("</think>", allowed_special="all")
    assert choice.token_ids.index(end) == 5
    assert not answer or choice.message.content in ("yes", "no")


@pytest.mark.models
def test_json_object_and_vllms_structured_outputs(tiny_stack, tiny):
    stack = tiny_stack("kimi-vl")
    tokenizer = kimi_tiktoken(tiny("kimi-vl"))
    closers = {tokenizer.encode_single_token(text): 9 for text in ('"', "}")}
    chat = partial(stack.chat, *HELLO, reasoning_effort="none")
    reply = chat(response_format={"type": "json_object"}, logit_bias=closers, max_tokens=900)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    reply = chat(extra={"structured_outputs": {"choice": ["yes", "no"]}})
    assert reply.choices[0].message.content in ("yes", "no")


def test_a_schema_that_does_not_compile_is_a_400_and_harms_nothing(tiny_stack):
    stack = tiny_stack("smolvlm")
    broken = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/$defs/no"}}}
    with pytest.raises(openai.BadRequestError, match="does not compile"):
        stack.chat(*HELLO, response_format=broken, stream=True)
    assert stack.chat(*HELLO).usage.completion_tokens > 0


class TestSampling:
    @pytest.fixture
    def tokens(self, tiny_stack):
        def sample(*, extra=None, **options):
            reply = tiny_stack("smolvlm").chat(*HELLO, extra=extra, **options)
            return [choice.token_ids for choice in reply.choices]

        return sample

    def test_a_seed_repeats_and_choices_differ(self, tokens):
        first = tokens(temperature=1.5, seed=3, n=3)
        assert (
            first == tokens(temperature=1.5, seed=3, n=3) != tokens(temperature=1.5, seed=30, n=3)
        )
        assert len(set(map(tuple, first))) == 3

    @pytest.mark.parametrize(
        "extra", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}, {"top_p": 1e-5}], ids=str
    )
    def test_truncation_to_one_token_is_greedy(self, tokens, extra):
        assert tokens(temperature=2, extra=extra) == tokens()

    def test_bias_stop_tokens_and_minimum(self, tokens):
        assert tokens(logit_bias={70: 100}) == [[70] * 16]
        stop = {"stop_token_ids": [70]}
        assert tokens(logit_bias={70: 100}, extra=stop) == [[70]]
        (late,) = tokens(logit_bias={70: 100}, extra=stop | {"min_tokens": 4})
        assert late.index(70) == 4

    @pytest.mark.parametrize(
        "extra",
        [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}],
        ids=str,
    )
    def test_penalties_reduce_repeats(self, tokens, extra):
        long = {"ignore_eos": True}
        (plain,), (penalised,) = (tokens(max_tokens=150, extra=long | e) for e in ({}, extra))
        assert len(set(penalised)) > len(set(plain))

    def test_extreme_values_leave_the_engine_alive(self, tokens):
        for extra in [
            {"temperature": 1e-300},
            {"temperature": 1, "top_k": 2**31 - 1, "seed": -(2**63)},
            {"temperature": 1, "seed": 2**63 - 1, "n": 2, "repetition_penalty": 0.01},
            {"logprobs": True, "top_logprobs": 20, "cache_salt": "\0é" * 500},
        ]:
            assert tokens(extra=extra)[0]


def test_a_seed_gives_one_answer_however_the_prompt_is_chunked(tiny_stack):
    """Alone, a prompt is read in one step. Beside a running request, it takes several."""
    stack, message = tiny_stack("smolvlm"), user("one two three " * 200)

    def sample(salt):
        reply = stack.chat(message, temperature=1.5, seed=3, extra={"cache_salt": salt})
        assert reply.usage.prompt_tokens > 3 * 128
        return reply.choices[0].token_ids

    alone = sample("alone")
    endless = {"stream": True, "max_tokens": 8000, "extra": {"ignore_eos": True}}
    with stack.chat(*HELLO, **endless) as other:
        next(other)
        assert sample("beside") == alone


def test_a_salt_separates_the_prefix_cache(tiny_stack):
    stack, message = tiny_stack("smolvlm"), user("one two three " * 30)
    replies = [stack.chat(message, extra={"cache_salt": salt}) for salt in ("a", "a", "b")]
    assert [r.usage.prompt_tokens_details.cached_tokens > 0 for r in replies] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("pattern", ["7", "[^\\s\\S]", "a^b", "(a"])
def test_a_regex_that_can_never_be_met_is_no_500(tiny_stack, pattern):
    stack = tiny_stack("smolvlm")
    seven = stack.http.post("/tokenize", json={"prompt": "7", "add_special_tokens": False})
    body = {"messages": HELLO, "structured_outputs": {"regex": pattern}, "max_tokens": 4}
    reply = stack.http.post(CHAT, json=body | {"stop_token_ids": seven.json()["tokens"]})
    assert reply.status_code == (200 if pattern == "7" else 400), reply.text


def test_a_schema_that_only_refers_to_itself_or_is_explosive_is_a_400(tiny_stack):
    choices = [{"anyOf": [{"required": [f"{x}{n}"]} for x in "abc"]} for n in range(30)]
    for schema in ({"$ref": "#"}, {"allOf": choices}):
        form = {"name": "x", "schema": schema, "strict": True}
        body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": form}}
        assert (
            error_of(tiny_stack("smolvlm").http.post(CHAT, json=body))["code"] == "invalid_schema"
        )


@pytest.mark.models
def test_kimis_prefill_on_a_cpu_takes_memory_in_step_with_the_prompt(tiny_stack):
    """Holding every score at once would take over 2 GiB more."""
    stack = tiny_stack("kimi-vl")
    (engine,) = [process for process in stack.descendants() if "EngineCor" in process.name()]
    before = engine.memory_info().rss
    stack.client.completions.create(model=stack.model, prompt=[70] * 8000, max_tokens=1)
    status = Path(f"/proc/{engine.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 - before < 400 * 2**20
