"""Chat requests as clients send them, and the errors that they get."""

import json

import pytest

from tests.support.checkpoints import FAMILY_NAMES, write_checkpoint
from tests.support.photos import data_url, image_part, noise, user
from tests.support.processes import Gateway
from tests.support.replies import CHAT, HELLO, WEATHER, answer, error_of, said
from tests.support.scripted import ScriptedDecoder

every_family = pytest.mark.parametrize("family", FAMILY_NAMES)


def sent(stack, **fields):
    """What the decoder is asked for."""
    response = stack.http.post(CHAT, json={"messages": HELLO} | fields)
    assert response.status_code == 200, response.text
    return stack.decoder.starts[-1]


def test_sampling_fields_reach_the_decoder(smol):
    fields = {
        "temperature": 0.3,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.05,
        "presence_penalty": 1.5,
        "frequency_penalty": -1,
        "repetition_penalty": 1.1,
        "seed": -5,
        "min_tokens": 2,
        "max_tokens": 9,
        "ignore_eos": True,
        "stop_token_ids": [3, 4],
    }
    start = sent(smol, **fields, logit_bias={"5": -100}, cache_salt="tenant")
    assert {name: getattr(start.sampling, name) for name in fields} == fields
    assert (dict(start.sampling.logit_bias), start.cache_salt) == ({5: -100}, "tenant")
    assert not sent(smol).sampling.ListFields()


def test_sampling_defaults_come_from_the_generation_config(tmp_path):
    defaults = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_new_tokens": 5}
    model = write_checkpoint("smolvlm", tmp_path, generation_config=defaults)
    with (
        ScriptedDecoder(model) as decoder,
        Gateway(model, decoder_peers=decoder.address) as gateway,
    ):
        gateway.decoder = decoder
        gateway.wait_for_decoders()
        sampling = sent(gateway, top_k=-1).sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.6, 0.95, 0)
    assert not sampling.HasField("max_tokens")


def test_both_token_limits(smol):
    smol.decoder.says("one two three")
    assert said(smol, max_tokens=1) == answer("one", finish="length")
    assert said(smol, max_tokens=1, max_completion_tokens=2) == answer("one two", finish="length")


def test_nulls_empty_lists_and_harmless_fields_change_nothing(smol):
    nothing = dict.fromkeys(
        ["stop", "seed", "n", "tool_choice", "response_format", "audio", "stream"]
    )
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "x_trace": 1, "best_of": 1}
    history = [*HELLO, {"role": "assistant", "content": None, "tool_calls": []}, *HELLO]
    plain = [*HELLO, {"role": "assistant", "content": ""}, *HELLO]
    assert sent(smol, messages=history, tools=[], **nothing, **harmless) == sent(
        smol, messages=plain
    )


@every_family
def test_our_own_reply_is_valid_history(scripted, family):
    stack = scripted(family)
    stack.decoder.says("</think>Fine." if family == "kimi-k2.5" else "Fine.")
    reply = stack.chat(*HELLO).choices[0].message
    sent(stack, messages=[*HELLO, reply.model_dump(), *HELLO])
    assert "Fine." in stack.decoder.prompt


@every_family
def test_equal_spellings_give_one_prompt(scripted, family):
    stack, parts = scripted(family), [{"type": "text", "text": "Be brief."}]
    as_text = sent(stack, messages=[{"role": "system", "content": "Be brief."}, *HELLO])
    assert sent(stack, messages=[{"role": "developer", "content": parts}, user("Hello")]) == as_text
    assert "Be brief." in stack.decoder.prompt


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t").replace("\n", "\r\n").encode(),
        lambda text: text.replace("\\n", "\n").replace("/", "\\/").encode(),
        lambda text: iter([text.encode()[:33], text.encode()[33:]]),
    ],
    ids=["byte order mark", "utf-16", "escaped and indented", "raw line break", "chunked"],
)
def test_spellings_of_a_body(smol, spell):
    messages = [user("Café 😀\nor tea?", noise((40, 30)), detail="low")]
    expected = sent(smol, messages=messages)
    body = spell(json.dumps({"messages": messages}, ensure_ascii=False))
    headers = {"content-type": "application/x-www-form-urlencoded"}  # curl's default
    assert smol.http.post(CHAT, content=body, headers=headers).status_code == 200
    expected.spans[0].encoding = False  # the image is known by now
    assert smol.decoder.starts[-2:] == [expected, expected]


def test_half_an_emoji_becomes_the_replacement_character(smol):
    body = b'{"messages": [{"role": "user", "content": "cut \\ud83d"}]}'
    assert smol.http.post(CHAT, content=body).status_code == 200
    assert "cut \ufffd<" in smol.decoder.prompt


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (b"", "line 1, column 1"),
        (b'{"messages": [],}', "line 1, column"),
        (b"[]", "must be an object"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"x": 1e999}', "too large"),
        (b'{"x": "caf\xe9"}', "byte 10 is not UTF-8"),
        (b'{"x": ' + b"[" * 65 + b"]" * 65 + b"}", "deeper than 64"),
        (b'{"x": ' + b"[" * 100_000, "deeper than 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_explained(smol, body, problem):
    assert problem in error_of(smol.http.post(CHAT, content=body))["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [user("a", {"type": "input_audio"})]}, "messages[0].content[1]"),
        (
            {"messages": [user({"type": "image_url", "image_url": {"url": 5}})]},
            "messages[0].content[0].image_url.url",
        ),
        (
            {"messages": [user({"type": "image_url", "image_url": {}})]},
            "messages[0].content[0]",
        ),
        (
            {"messages": [{"role": "user", "content": "x", "images": ["AAAA"]}]},
            "messages[0].images",
        ),
        ({"temperature": 2.1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"mm_processor_kwargs": {"max_pixels": 5}}, "mm_processor_kwargs"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_callers_mistake_is_a_400_that_names_the_field(smol, fields, param):
    assert error_of(smol.http.post(CHAT, json={"messages": HELLO} | fields))["param"] == param


@pytest.mark.parametrize(
    "fields",
    [
        {"best_of": 3},
        {"use_beam_search": True},
        {"guided_json": {}},
        {"truncate_prompt_tokens": 10},
        {"bad_words": ["no"]},
        {"modalities": ["text", "audio"]},
        {"functions": [WEATHER["function"]]},
        {"chat_template": "{{ 1 }}"},
        {"max_new_tokens": 3},
        {"prompt_logprobs": 0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_we_cannot_honour_is_refused_by_name(smol, fields):
    error = error_of(smol.http.post(CHAT, json={"messages": HELLO} | fields))
    assert (error["param"], error["code"]) == (*fields, "unsupported_parameter")


def test_unknown_routes_methods_and_models_get_error_objects(smol):
    assert error_of(smol.http.post("/v1/moderations", json={}), 404)["code"] == "not_found"
    assert error_of(smol.http.get(CHAT), 405)["code"] == "method_not_allowed"
    error = error_of(smol.http.post(CHAT, json={"model": "gpt", "messages": HELLO}), 404)
    assert (error["code"], smol.model in error["message"]) == ("model_not_found", True)
    assert smol.client.models.retrieve(smol.model).max_model_len == 8192


def test_a_prompt_over_the_context_is_refused_before_any_decoding(smol):
    body = {"messages": [user(*(noise((30, 30), seed) for seed in range(6)))]}
    with smol.preprocessor.growth("chiasm_decoded_media_total") as decoded:
        count = smol.http.post("/tokenize", json=body).json()["count"]
        error = error_of(smol.http.post(CHAT, json=body))
        assert decoded() == 0
    assert error["code"] == "context_length_exceeded"
    assert "is 8192 tokens" in error["message"]
    assert f"{count} in the prompt ({6 * 17 * 81} of them for media)" in error["message"]


def test_the_context_is_counted_exactly(smol):
    messages = [user(noise((30, 20)), "What?")]
    counted = smol.http.post("/tokenize", json={"messages": messages}).json()
    room = counted["max_model_len"] - counted["count"]
    assert sent(smol, messages=messages, max_tokens=room).token_ids == counted["tokens"]
    too_many = smol.http.post(CHAT, json={"messages": messages, "max_tokens": room + 1})
    assert error_of(too_many)["code"] == "context_length_exceeded"


def test_the_final_message_can_be_continued(k25):
    k25.decoder.says(" blue")
    messages = [*HELLO, {"role": "assistant", "content": "The sky is"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert said(k25, messages=messages, **fields) == answer(" blue")
    assert k25.decoder.prompt.endswith("<think></think>The sky is")


class TestImages:
    def keys(self, stack, *parts, **fields):
        return [span.unit_key for span in sent(stack, messages=[user(*parts)], **fields).spans]

    def test_order_is_kept_when_some_are_cached_and_a_repeat_is_encoded_once(self, k25):
        known, large, small = noise((56, 56), 1), noise((900, 700), 2), noise((28, 56), 3)
        (known_key,) = self.keys(k25, known)
        with k25.encoder.growth("chiasm_encoded_units_total") as encoded:
            keys = self.keys(k25, large, "and", known, small, large)
            assert encoded() == 2
        assert [span.num_rows for span in k25.decoder.starts[-1].spans] == [825, 4, 2, 825]
        assert keys == [*self.keys(k25, large), known_key, *self.keys(k25, small), keys[0]]

    def test_usage_counts_image_tokens_on_a_miss_and_a_hit(self, k25):
        image = noise((84, 56), 4)
        once, again = (k25.chat(user(image)).usage.prompt_tokens for _ in range(2))
        markers = len(
            k25.decoder.tokenizer.encode("<|media_begin|>image<|media_content|><|media_end|>\n").ids
        )
        assert once == again == k25.chat(user("")).usage.prompt_tokens + markers + 6
        assert k25.chat(user(image, image)).usage.prompt_tokens == once + markers + 6

    def test_detail_counts_only_where_it_changes_pixels(self, k25):
        image = noise((700, 700), 5)
        keys = {
            d: self.keys(k25, image_part(image, d)) for d in ("auto", "high", "original", "low")
        }
        assert keys["auto"] == keys["high"] == keys["original"] != keys["low"]

    def test_a_salt_separates_the_embedding_cache(self, k25):
        image = noise((56, 56), 6)
        with k25.encoder.growth("chiasm_encoded_units_total") as encoded:
            keys = [self.keys(k25, image, cache_salt=salt)[0] for salt in ("a", "b", "a")]
            assert encoded() == 2
        assert keys[0] == keys[2] != keys[1]

    def test_a_clients_uuid_is_not_an_identity(self, k25):
        parts = [image_part(noise((56, 56), seed)) | {"uuid": "same"} for seed in (7, 8)]
        assert self.keys(k25, parts[0]) != self.keys(k25, parts[1])

    def test_other_clients_spellings_of_a_part(self, k25):
        url = data_url(noise((56, 56), 9))
        expected = self.keys(k25, image_part(url))
        for part in (
            {"type": "image_url", "image_url": url},
            {"type": "input_image", "image_url": url},
        ):
            assert self.keys(k25, part) == expected

    @every_family
    @pytest.mark.parametrize("size", [(1, 1), (500, 1), (1, 500), (500, 3), (3, 3)])
    def test_degenerate_sizes_are_answered(self, scripted, family, size):
        assert self.keys(scripted(family), noise(size))

    @every_family
    @pytest.mark.parametrize("role", ["system", "assistant", "tool"])
    def test_an_image_in_any_role_reaches_the_prompt(self, scripted, family, role):
        message = user("See:", noise((56, 56)), detail="low") | {"role": role}
        assert len(sent(scripted(family), messages=[message, *HELLO]).spans) == 1
