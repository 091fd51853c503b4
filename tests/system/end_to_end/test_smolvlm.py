"""Real weights, through every service, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from tests.support.clips import Video
from tests.support.photos import file_of, image_part, photo, user

pytestmark = pytest.mark.engine

ENCODED = "chiasm_encoded_units_total"
DECODED = "chiasm_decoded_media_total"


def ids(reply):
    return reply.prompt_token_ids, reply.choices[0].token_ids


def test_a_cat_is_called_a_cat(stack):
    reply = stack.chat(user(photo("chelsea"), "What animal is this?", detail="low"))
    assert "cat" in reply.choices[0].message.content.lower().split()
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids) > 64
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + len(reply.choices[0].token_ids)


@pytest.mark.parametrize(
    ("parts", "detail"),
    [
        pytest.param(["Tell me about the sea."], None, id="text"),
        pytest.param([photo("coffee"), "Describe this."], "low", id="one photo"),
        pytest.param(
            ["Compare", photo("rocket"), "and", photo("astronaut"), "in detail."], "low", id="two"
        ),
        pytest.param([photo("chelsea", (450, 200)), "Describe this in detail."], None, id="tiled"),
    ],
)
def test_prompt_and_greedy_tokens_equal_transformers(stack, smolvlm_reference, parts, detail):
    expected = smolvlm_reference.answer(("user", *parts), split=detail != "low")
    assert ids(stack.chat(user(*parts, detail=detail))) == expected


def test_several_turns_equal_transformers(stack, smolvlm_reference):
    first = [photo("chelsea"), "What is this?"]
    reply = stack.chat(
        {"role": "system", "content": "Be brief."},
        user(*first, detail="low"),
        {"role": "assistant", "content": "A cat."},
        user("What colour are its eyes?"),
    )
    turns = [("system", "Be brief."), ("user", *first), ("assistant", "A cat.")]
    assert ids(reply) == smolvlm_reference.answer(
        *turns, ("user", "What colour are its eyes?"), split=False
    )


def test_a_clip_is_described_with_transformers_prompt(stack, smolvlm_reference):
    cat = photo("chelsea")
    clip = Video.of((cat.crop((4 * i, 20, 4 * i + 320, 260)) for i in range(24)), fps=12)
    parts = [clip, "What animal is in this video?"]
    reply = stack.chat(user(*parts))
    expected = smolvlm_reference.inputs(("user", *parts))["input_ids"][0].tolist()
    assert reply.prompt_token_ids == expected
    assert "cat" in reply.choices[0].message.content.lower()


def test_a_stream_says_the_same(stack):
    message = user(photo("chelsea"), "What animal is this?", detail="low")
    whole = stack.chat(message)
    *chunks, last = stack.chat(message, stream=True, stream_options={"include_usage": True})
    assert len(chunks) > 2
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_without_a_limit_the_answer_runs_to_the_end_of_the_context(stack):
    (model,) = stack.client.models.list()
    assert (model.id, model.max_model_len) == (stack.model, 1024)
    reply = stack.chat(user(" a" * 990), max_tokens=None, extra={"ignore_eos": True})
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.completion_tokens > 16
    assert reply.usage.total_tokens == 1024


def test_a_repeated_image_is_neither_decoded_nor_encoded(stack):
    image = photo("coffee", (300, 200))
    with stack.growth(ENCODED) as encoded, stack.growth(DECODED) as decoded:
        first = stack.chat(user(image, "What is this?", detail="low"))
        assert (decoded(), encoded()) == (1, 1)
        again = stack.chat(user(image, "What is this?", detail="low"))
        assert (decoded(), encoded()) == (1, 1)
        # The same picture in another container is decoded, but its unit is known.
        stack.chat(user(image_part(file_of(image, "BMP"), "low"), "What is this?"), max_tokens=1)
        assert (decoded(), encoded()) == (2, 1)
    assert ids(again) == ids(first)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert again.usage.prompt_tokens_details.cached_tokens == 64


def test_another_image_of_the_same_size_gets_its_own_answer(stack, smolvlm_reference):
    replies = []
    for name in ("chelsea", "rocket"):
        parts = [photo(name, (320, 240)), "What is in this photo?"]
        replies.append(ids(stack.chat(user(*parts, detail="low"))))
        assert replies[-1] == smolvlm_reference.answer(("user", *parts), split=False)
    assert replies[0][0] == replies[1][0]
    assert replies[0][1] != replies[1][1]


@pytest.mark.slow
def test_eight_concurrent_requests_get_their_own_answers(stack, smolvlm_reference):
    images = [photo(name, (200, 200)) for name in ("chelsea", "rocket", "coffee", "astronaut")]
    images += [
        Image.new("RGB", (200, 200), colour) for colour in ("red", "green", "blue", "yellow")
    ]
    question = "Describe this image."
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda i: stack.chat(user(i, question, detail="low")), images))
    expected = [smolvlm_reference.answer(("user", i, question), split=False) for i in images]
    assert len({tuple(answer) for _, answer in expected}) == 8
    assert list(map(ids, replies)) == expected


@pytest.mark.slow
def test_five_turns_about_several_photos_cost_only_their_new_ones(stack, smolvlm_reference):
    questions = [
        [photo("chelsea", (360, 240)), "What animal is this?"],
        [photo("rocket", (360, 240)), "And what is this?"],
        ["What colour is the sky there?"],
        [photo("coffee", (360, 240)), photo("astronaut", (240, 240)), "Is there a cup?"],
        ["What was in the first photo?"],
    ]
    messages, turns = [], []
    for parts in questions:
        messages.append(user(*parts, detail="low"))
        turns.append(("user", *parts))
        stack.redis.client.flushall()
        with (
            stack.growth(ENCODED) as encoded,
            stack.growth("chiasm_cache_bytes_total", direction="read") as read,
        ):
            reply = stack.chat(*messages, max_tokens=10)
            num_new = len(parts) - 1
            assert (encoded(), read()) == (num_new, num_new * 64 * 576 * 4)
        assert ids(reply) == smolvlm_reference.answer(*turns, split=False, max_tokens=10)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        turns.append(("assistant", reply.choices[0].message.content))


def test_a_file_that_is_no_image_is_named_and_harms_nothing(stack):
    bad = user("Look:", photo("chelsea"), image_part(b"<html>Not found</html>"), detail="low")
    with pytest.raises(openai.BadRequestError, match=r"messages\[1\]\.content\[2\].*HTML") as error:
        stack.chat({"role": "system", "content": "Be brief."}, bad)
    assert error.value.param == "messages[1].content[2]"
    reply = stack.chat(user(photo("chelsea"), "What animal is this?", detail="low"))
    assert "cat" in reply.choices[0].message.content


def test_the_gateway_shows_every_services_metrics(stack):
    samples = stack.metrics()
    services = {s.labels["service"] for s in samples if "resident_memory" in s.name}
    assert services == {"gateway", "preprocessor", "encoder", "decoder"}
    assert all(sample.name.startswith(("chiasm_", "vllm:")) for sample in samples)
    assert stack.metric("chiasm_encoder_attention_kernel", kernel="sdpa") == 1


def test_only_the_encoder_and_the_decoder_load_torch(stack):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    preprocessor = stack.child("preprocessor")
    assert not any(map(has_torch, [stack.child("gateway"), preprocessor, *preprocessor.children()]))
    assert has_torch(stack.child("encoder"))
