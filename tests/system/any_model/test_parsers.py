"""vLLM's parsers, in a real decoder, on a model whose weights make it say one thing."""

import json
from itertools import pairwise

import pytest
import torch
import transformers

from tests.support.architectures.tiny import END, byte_tokenizer
from tests.support.processes import Gateway, Serve
from tests.support.proxy import reached_twice
from tests.support.replies import HELLO, WEATHER, said

pytestmark = [pytest.mark.engine, pytest.mark.slow]

CALL = ['{"name": "get_weather", ', '"arguments": {"city": "Os', 'lo", "metric": true}}']
SPEECH = ["<think>", "I wonder.", "</think>", "Let me look.", "<tool_call>", *CALL, "</tool_call>"]
TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for turn in messages %}<|im_start|>{{ turn.role ~ ':' ~ (turn.content or '') }}
{%- for call in turn.tool_calls or [] %}[{{ call.function.arguments.city }}]{% endfor -%}
<|im_end|>{% endfor %}<|im_start|>assistant:"""
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant:",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": END, "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}
WAYS = {
    "named": ({"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}, {}),
    "response template": ({}, {"response_template": RESPONSE_TEMPLATE}),
}


@torch.no_grad()
def write_speaker(folder, tokenizer_settings):
    """Its layer adds nothing, and its head maps each token of the speech to the next."""
    tokenizer = byte_tokenizer([], {})
    tokenizer.add_tokens(SPEECH)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | tokenizer_settings))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        weight.zero_()
    steps = pairwise(tokenizer.convert_tokens_to_ids([":", *SPEECH, END]))
    for column, (token, following) in enumerate(steps):
        model.model.embed_tokens.weight[token, column] = model.lm_head.weight[following, column] = 5
    model.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module", params=WAYS)
def speaker(request, tmp_path_factory):
    folder, (options, settings) = tmp_path_factory.mktemp("speaker"), WAYS[request.param]
    tokenizer = write_speaker(folder, settings)
    with Serve(folder, **options) as stack:
        stack.tokenizer = tokenizer
        yield stack.wait_ready()


def test_reasoning_text_and_a_call_come_apart(speaker):
    answer = said(speaker, tools=[WEATHER], temperature=0)
    ((name, arguments),) = answer.pop("calls")
    assert (name, json.loads(arguments)) == ("get_weather", {"city": "Oslo", "metric": True})
    assert answer == {"reasoning": "I wonder.", "content": "Let me look.", "finish": "tool_calls"}


def test_a_parser_reads_on_from_a_lost_decoders_tokens(speaker):
    expected = said(speaker, tools=[WEATHER], temperature=0)
    port = int(speaker.child("decoder").environ()["CHIASM_PORT"])
    with (
        reached_twice(port) as (addresses, cutter),
        Gateway(speaker.model, decoder_peers=addresses) as gateway,
    ):
        for num_bytes in (120, 200, 280):
            gateway.wait_ready().wait_for_decoders(2)
            cutter.cut_after(num_bytes)
            assert said(gateway, tools=[WEATHER], temperature=0) == expected
        assert gateway.metric("chiasm_resumed_answers_total") >= 2


def test_anthropics_clients_get_the_same(speaker):
    tool = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
    body = {"model": speaker.model, "messages": HELLO, "tools": [tool], "max_tokens": 50}
    reply = speaker.http.post("/v1/messages", json=body).json()
    assert reply["content"][-1]["input"] == {"city": "Oslo", "metric": True}
    assert reply["stop_reason"] == "tool_use"


def test_the_checkpoints_template_writes_tools_and_earlier_calls(speaker):
    called = speaker.chat(*HELLO, tools=[WEATHER]).choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Rain."}
    reply = speaker.chat(*HELLO, called, result, tools=[WEATHER])
    prompt = speaker.tokenizer.decode(reply.prompt_token_ids)
    assert prompt.startswith(json.dumps(WEATHER))
    assert "Let me look.[Oslo]<|im_end|><|im_start|>tool:Rain." in prompt


def test_a_forced_call_fits_its_schema_whatever_the_model_would_say(speaker):
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    ((name, arguments),) = said(speaker, tools=[WEATHER], temperature=0, **forced)["calls"]
    assert (name, json.loads(arguments).keys()) == ("get_weather", {"city", "metric"})
