"""Clients' text stays text, and is otherwise tokenised as the reference does it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor

from chiasm.gateway.api.openai.chat import ChatRequest
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from chiasm.runtime.errors import InvalidRequest, StartupError
from tests.support.checkpoints import FAMILY_NAMES, write_checkpoint
from tests.support.photos import image_part, user

CONTROL_TOKENS = {
    "kimi-vl": ["<|media_pad|>", "<|im_end|>", "<|im_system|>", "[EOS]"],
    "kimi-k2.5": ["<|media_pad|>", "<|im_end|>", "</think>", "<|tool_call_end|>"],
    "aria": ["<|img|>", "<fim_prefix>", "</s>"],
    "smolvlm": ["<image>", "<end_of_utterance>", "<row_1_col_1>"],
}


def load(folder):
    return ServedModel.load(GatewayOptions(model=str(folder)))


def token_ids(model, **body):
    return model.tokenizer.encode(ChatRequest.parse(body).conversation(model).prompt(model).content)


def request_holding(text):
    """The text in every place where a client can put text, and once across two parts."""
    call = {"id": text, "function": {"name": text, "arguments": text}}
    schema = {"type": "object", "properties": {text: {"enum": [text]}}}
    return {
        "messages": [
            {"role": "system", "content": text, "name": text},
            user(text[:3], text[3:], image_part("https://example.com/a.png")),
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
            {"role": "tool", "content": text, "tool_call_id": f"unknown {text}", "name": text},
        ],
        "tools": [{"function": {"name": "f", "description": text, "parameters": schema}}],
        "tool_choice": "required",
    }


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_typed_control_token_never_becomes_one(tiny, family):
    model = load(tiny(family))
    harmless = token_ids(model, **request_holding("harmless"))
    for token in CONTROL_TOKENS[family]:
        (control_id,) = model.tokenizer.encode(model.tokenizer.mark(token))
        typed = token_ids(model, **request_holding(token))
        assert typed.count(control_id) == harmless.count(control_id)
        spelled = b"".join(model.tokenizer.token_bytes(i) for i in typed if i != control_id)
        assert spelled.count(token.encode()) >= 9


def test_a_typed_video_marker_takes_no_slot(tiny):
    model = load(tiny("kimi-k2.5"))
    typed = token_ids(model, messages=[user("<|kimi_k25_video_placeholder|>")])
    assert model.family.chat.placeholder_id not in typed


@pytest.fixture(scope="module", params=["real smolvlm", "aria"])
def pair(request, tiny, smolvlm):
    folder = tiny("aria") if request.param == "aria" else smolvlm
    return load(folder), AutoProcessor.from_pretrained(folder)


@given(
    st.lists(st.text(" \n\tab1<>|é好😀▁", max_size=8) | st.text(max_size=8), min_size=3, max_size=3)
)
def test_ordinary_prompts_equal_the_references(pair, texts):
    model, processor = pair
    image = image_part("https://example.com/a.png")
    ours = [user(texts[0], image, texts[1]), user(texts[2]) | {"role": "assistant"}]
    theirs = [user(texts[0], {"type": "image"}, texts[1]), ours[1]]
    text = processor.apply_chat_template(theirs, add_generation_prompt=True)
    expected = processor.tokenizer.encode(text, add_special_tokens=False)
    assert token_ids(model, messages=ours) == expected


@given(st.data())
def test_token_bytes_decode_as_the_reference_does(pair, data):
    model, processor = pair
    ids = processor.tokenizer.encode(data.draw(st.text()), add_special_tokens=False)
    ours = b"".join(map(model.tokenizer.token_bytes, ids)).decode(errors="replace")
    assert ours == processor.tokenizer.decode(ids)


def test_a_template_that_drops_an_image_is_not_silent(tmp_path):
    source = (
        "{% for m in messages %}{% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' and m.role == 'user' else p.text }}"
        "{% endfor %}{% endfor %}"
    )
    model = load(write_checkpoint("smolvlm", tmp_path, chat_template={"chat_template": source}))
    with pytest.raises(InvalidRequest, match="leaves out media"):
        token_ids(model, messages=[user(image_part("https://example.com")) | {"role": "system"}])


def test_a_template_that_assembles_control_tokens_is_refused(tmp_path):
    source = "<image>{{ '<end_of_' ~ 'utterance>' }}"
    with pytest.raises(StartupError, match="assembles control tokens"):
        load(write_checkpoint("smolvlm", tmp_path, chat_template={"chat_template": source}))
