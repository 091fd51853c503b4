"""The four Qwen checkpoints, through every service and on both of vLLM's runners, against
transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from PIL import Image

from tests.support.checkpoints import QWEN_NAMES
from tests.support.clips import Video
from tests.support.engines import GPU_RUNNER
from tests.support.parity import ask, assert_matches
from tests.support.photos import noise, photo, user
from tests.support.processes import Serve

pytestmark = [pytest.mark.models, pytest.mark.engine]
IN_MAIN_SUITE = [("qwen3-vl-moe", "cpu runner"), ("qwen3.5-moe", "cpu runner")]
ALL = [(family, runner) for runner in ("cpu runner", "gpu runner") for family in QWEN_NAMES]
# CI has time for the dense models on one runner only.
OUTSIDE_CI = [("qwen3-vl", "gpu runner"), ("qwen3.5", "gpu runner")]
MARKS = dict.fromkeys(IN_MAIN_SUITE, ()) | dict.fromkeys(OUTSIDE_CI, pytest.mark.large)
CASES = [
    pytest.param(case, id=", ".join(case), marks=MARKS.get(case, pytest.mark.slow))
    for case in dict.fromkeys(IN_MAIN_SUITE + ALL)
]
# Flat frames, since transformers resizes video only with torchvision, which rounds otherwise.
FRAMES = [Image.new("RGB", (160, 96), (9 * i, 255 - 9 * i, 40)) for i in range(25)]


class Qwen:
    def __init__(self, stack, reference, family, runner):
        self.stack, self.reference, self.family = stack, reference, family
        self.interpreted = runner == "gpu runner"  # its kernels run in Python here, slowly

    def ask(self, parts, **more):
        return ask(self.stack, parts, max_tokens=3 if self.interpreted else 12, **more)

    def assert_answers(self, parts, **more):
        reply = self.ask(parts, **more)
        assert_matches(reply, self.reference, parts, **more)
        return reply


@pytest.fixture(scope="module", params=CASES)
def qwen(request, tiny, reference):
    """With no flags on the CPU's runner, as a user would start it."""
    family, runner = request.param
    options = {"env": GPU_RUNNER, "max_model_len": 1024} if runner == "gpu runner" else {}
    with Serve(tiny(family), resizer="pillow", **options) as stack:
        yield Qwen(stack.wait_ready(), reference(family), family, runner)


def test_video_beside_an_image(qwen):
    qwen.assert_answers(["Is", noise((96, 700)), "in", Video.of(FRAMES, fps=10), "?"])


def test_a_second_turn_starts_from_the_firsts_cached_prefix(qwen):
    first = [photo("chelsea"), noise((700, 100)), "Describe these."]
    qwen.assert_answers(first)
    history = [("user", *first), ("assistant", "A cat.")]
    reply = qwen.assert_answers(["And", noise((120, 600)), "?"], history=history)
    assert reply.usage.prompt_tokens_details.cached_tokens >= 96


def test_a_concurrent_mix(qwen):
    twice = noise((500, 150), 1)
    requests = [["What is a naïve 图片?"], [twice, "and", twice], [noise((150, 500), 2), "What?"]]
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(qwen.ask, requests))
    for parts, reply in zip(requests, replies, strict=True):
        assert_matches(reply, qwen.reference, parts)


def test_the_comparison_notices_plain_positions_and_missing_deepstack(qwen):
    parts = [noise((420, 170), 3), "What?"]
    reply = qwen.assert_answers(parts)
    language_model = qwen.reference.model.model.language_model
    seen = 0

    def plain_positions(module, args, kwargs):
        nonlocal seen
        count = kwargs["inputs_embeds"].shape[1]
        seen += count
        return args, kwargs | {"position_ids": torch.arange(seen - count, seen)[None]}

    def no_deepstack(module, args, kwargs):
        return args, kwargs | {"deepstack_visual_embeds": None}

    for fault in [plain_positions, *[no_deepstack] * ("vl" in qwen.family)]:
        hook = language_model.register_forward_pre_hook(fault, with_kwargs=True)
        with hook, pytest.raises(AssertionError, match="log-probabilities"):
            assert_matches(reply, qwen.reference, parts)


@pytest.mark.parametrize("qwen", CASES[: len(IN_MAIN_SUITE)], indirect=True)
def test_forced_calls_are_valid_even_for_random_weights(qwen):
    properties = {
        "city": {"enum": ["Oslo", "12"]},
        "days": {"enum": [1, 2]},
        "hot": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    request = {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": schema}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "reasoning_effort": "none",
        "max_tokens": 400,
    }
    (choice,) = qwen.stack.chat(user(noise((90, 90)), "Weather?"), **request).choices
    (call,) = choice.message.tool_calls
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), schema)


@pytest.mark.large
def test_a_phones_photo_is_served_and_cached_under_the_defaults(tiny):
    parts = [photo("coffee", (4032, 3024)), "What?"]
    with Serve(tiny("qwen3-vl"), resizer="pillow") as stack:
        first = ask(stack.wait_ready(), parts, max_tokens=1)
        assert first.usage.prompt_tokens > 126 * 94
        ask(stack, ["No prefix hit, this time.", *parts], max_tokens=1)
        assert stack.metric("chiasm_decoder_units_total", origin="inline") == 0
        assert stack.metric("chiasm_encoded_units_total") == 1
