"""An answer whose connection is cut goes on from its tokens, as if nothing had happened.

The gateway takes one engine for two. tests/system/pools kills real ones.
"""

import pytest

from tests.support.photos import user
from tests.support.processes import Gateway, wait_until
from tests.support.proxy import reached_twice
from tests.support.replies import CHAT, WEATHER, events
from tests.system.staging.conftest import with_layouts

pytestmark = [pytest.mark.engine, with_layouts("one worker", "gpu runner", "kimi")]

LONG = {"ignore_eos": True}
DIGITS = {"type": "array", "items": {"enum": [17, 42, 99]}, "minItems": 30, "maxItems": 30}
CASES = {
    "choices and penalties": LONG | {"n": 3, "frequency_penalty": 1.5, "repetition_penalty": 1.3},
    "a seed": LONG | {"temperature": 1, "seed": 7, "n": 2},
    "a schema": {"structured_outputs": {"json": DIGITS}},
    "a call": {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
}


@pytest.fixture
def front(stack):
    peers = {"preprocessor_peers": stack.preprocessor.address}
    with (
        reached_twice(stack.decoder.port) as (addresses, cutter),
        Gateway(stack.model, resizer="pillow", decoder_peers=addresses, **peers) as gateway,
    ):
        gateway.cutter = cutter
        yield gateway.wait_ready()


def streamed(gateway, body):
    """Each choice's tokens, text and ending; every log-probability; and the usage."""
    *chunks, last, _ = events(gateway.http.post(CHAT, json=body))
    choices, scores = {}, {}
    for (choice,) in (chunk["choices"] for chunk in chunks):
        tokens, text, _ = choices.get(choice["index"], ([], "", None))
        text += choice["delta"].get("content", "")
        text += "".join(c["function"]["arguments"] for c in choice["delta"].get("tool_calls", ()))
        tokens += choice.get("token_ids", [])
        choices[choice["index"]] = tokens, text, choice["finish_reason"]
        own = scores.setdefault(choice["index"], [])
        own += [token["logprob"] for token in (choice["logprobs"] or {}).get("content", ())]
    usage = last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]
    return choices, [score for index in sorted(scores) for score in scores[index]], usage


def test_a_stream_that_is_cut_equals_one_that_is_not(stack, front):
    is_slow = stack.layout.answer_tokens < 12  # under Triton's interpreter
    for name, fields in CASES.items():
        body = {"messages": [user(*stack.images(1), name)], "temperature": 0, "logprobs": True}
        body |= {
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        body |= {"max_tokens": 16 if is_slow else 100, **stack.options, **fields}
        whole, scores, usage = streamed(front, body)
        # With the same salt, the prefix cache also holds the answer. With another, nothing.
        for salt in [""] if is_slow else ["", "other"]:
            wait_until(lambda: front.metric("chiasm_peers", role="decoder", state="ready") == 2)
            with front.growth("chiasm_resumed_answers_total") as resumed:
                front.cutter.cut_after((30 if is_slow else 20) * usage[1])
                cut = streamed(front, body | {"cache_salt": salt})
                assert resumed() == 1, name
            assert cut == (whole, pytest.approx(scores, abs=1e-3), usage), name
