"""The flags that set what a request leaves open."""

import json

import pytest

from chiasm.runtime.host.machine import free_port
from tests.support.photos import noise, user
from tests.support.processes import run_chiasm
from tests.support.replies import HELLO
from tests.support.scripted import scripted_stack

TEMPLATE = (
    "{{ greeting }}{% for part in messages[-1].content %}{% generation %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' if messages|length < 4 }}"
    "{% endgeneration %}{% endfor %}{{ '<|image_pad|>' if messages|length == 4 }}"
)


def test_each_default_acts_and_yields_to_the_request(tiny):
    options = {
        "chat_template": TEMPLATE,
        "default_chat_template_kwargs": json.dumps({"greeting": "Ahoy "}),
        "mm_processor_kwargs": json.dumps({"max_pixels": 4096}),
        "override_generation_config": json.dumps(
            {"temperature": 0.25, "max_new_tokens": 3, "presence_penalty": 1.5}
        ),
    }
    with scripted_stack(tiny("qwen3-vl"), gateway=options) as stack:
        starts, picture = stack.decoder.starts, user(noise((320, 320)), "What?")
        stack.chat(picture, temperature=None, max_tokens=None)
        assert (
            stack.decoder.prompt == f"Ahoy <|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>What?"
        )
        assert (starts[-1].sampling.temperature, starts[-1].sampling.max_tokens) == (0.25, 3)
        assert starts[-1].sampling.presence_penalty == 1.5

        own = {
            "mm_processor_kwargs": {"max_pixels": 102400},
            "chat_template_kwargs": {"greeting": "Yo"},
        }
        stack.chat(picture, temperature=0.5, max_tokens=100, extra=own)
        assert stack.decoder.prompt.startswith("Yo<")
        assert starts[-1].spans[0].num_rows == 100
        assert (starts[-1].sampling.temperature, starts[-1].sampling.max_tokens) == (0.5, 3)
        stack.chat(*HELLO, max_tokens=2, presence_penalty=0)
        assert (starts[-1].sampling.max_tokens, starts[-1].sampling.presence_penalty) == (2, 0)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--chat-template", "absent.jinja", "cannot read absent.jinja"),
        ("--mm-processor-kwargs", '{"max_pixel": 1}', "max_pixel"),
        ("--mm-processor-kwargs", "{oops", "--mm-processor-kwargs"),
        ("--override-generation-config", '{"num_beams": 2}', "cannot set num_beams"),
        ("--override-generation-config.top_p", "2", "top_p in --override-generation-config"),
        ("--default-chat-template-kwargs", '{"messages": []}', "cannot set messages"),
    ],
)
def test_a_bad_default_stops_the_start(tiny, flag, value, message):
    result = run_chiasm("serve", tiny("qwen3-vl"), flag, value, "--port", free_port())
    assert result.returncode == 1
    assert message in result.stderr
    assert "Start" not in result.stderr
