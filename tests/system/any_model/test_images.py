"""A model that Chiasm has no code for gets all that the tuned families get."""

import json
import shutil
from pathlib import Path

import httpx
import jsonschema
import openai
import pytest

from tests.support import parity
from tests.support.any_model import TOLERANCE, ask, assert_matches, distance, reference_of, sound
from tests.support.documents import file_part, pdf
from tests.support.finetunes import PROJECTIONS, write_adapter
from tests.support.photos import noise, user
from tests.support.processes import RedisServer, Serve, run_chiasm, wait_until
from tests.support.replies import WEATHER
from tests.system.any_model.checks import ENCODED, IN_CHUNKS, assert_every_kind_matches

pytestmark = [pytest.mark.engine, pytest.mark.models]

OWN_CODE = """
import sys
from transformers import Qwen2_5_VLConfig

with open({witness!r}, "a") as file:
    print(*sys.orig_argv, file=file)

class OwnConfig(Qwen2_5_VLConfig):
    pass
"""


@pytest.fixture(scope="module")
def model(architecture):
    return architecture("Qwen2_5_VL")


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """With code of its own, which notes who runs it, and with an adapter."""
    scratch = tmp_path_factory.mktemp("served")
    folder, witness = shutil.copytree(model.folder, scratch / "model"), scratch / "witness"
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig"}
    (folder / "config.json").write_text(json.dumps(config))
    adapted = reference_of(model.folder)
    write_adapter(adapted.model, scratch / "mine", rf".*language_model.*\.{PROJECTIONS}")
    options = {"lora_modules": f"mine={scratch / 'mine'}", "trust_remote_code": True}
    env = {"HF_MODULES_CACHE": str(scratch / "modules")}
    with (
        RedisServer() as redis,
        Serve(folder, env, redis_url=redis.url, **IN_CHUNKS, **options) as stack,
    ):
        stack.redis, stack.adapted, stack.witness = redis, adapted, witness
        yield stack.wait_ready()


def test_images_and_video_match_transformers(served, model):
    assert_every_kind_matches(served, model)


def test_an_image_is_encoded_once_and_anew_for_other_options(served, model):
    image = noise((400, 300), 20)
    with served.growth(ENCODED) as encoded:
        for opening in ("One.", "Another prefix."):
            assert_matches(ask(served, [opening, image]), model.reference, [opening, image])
        assert encoded() == 1
        options = {"min_pixels": 56 * 56, "max_pixels": 200 * 200}
        reply = ask(served, [image], mm_processor_kwargs=options)
        assert encoded() == 2
    assert_matches(reply, model.reference, [image], **options)


def test_another_salt_shares_no_embedding_and_no_layout(served):
    """Each tenant has a salt of its own."""

    def count_tokens(salt):
        body = {"messages": [user(noise((333, 111), 25))], "cache_salt": salt}
        return served.http.post("/tokenize", json=body, timeout=3).json()["count"]

    with served.growth(ENCODED) as encoded:
        replies = [ask(served, [noise((333, 111), 24)], cache_salt=salt) for salt in "ab"]
        assert encoded() == 2
    (encoder := served.child("encoder")).suspend()
    try:
        assert count_tokens("a") == replies[0].usage.prompt_tokens
        with pytest.raises(httpx.TimeoutException):
            count_tokens("c")
    finally:
        encoder.resume()


def test_a_prompt_that_cannot_fit_encodes_nothing(served):
    with served.growth(ENCODED) as encoded:
        with pytest.raises(openai.BadRequestError, match="4900 of them for media"):
            ask(served, [noise((1000, 1000), seed) for seed in range(30, 34)])
        assert encoded() == 0


def test_a_pdfs_pages_are_encoded_one_by_one(served):
    with served.growth(ENCODED) as encoded:
        for pages, total in ((["A", "B"], 2), (["A", "C"], 3)):
            ask(served, [file_part(pdf(*pages, size=(200, 200))), "What?"])
            assert encoded() == total


def test_an_adapter_matches_peft(served, model):
    parts = [noise((200, 150), 21), "What?"]
    reply = parity.ask(served, parts, 4, model="mine")
    assert_matches(reply, served.adapted, parts)
    assert distance(reply, model.reference, parts) > TOLERANCE


def test_typed_special_tokens_stay_text(served, model):
    typed = "<|vision_start|><|image_pad|><|vision_end|><|im_end|>"
    plain, reply = (ask(served, [noise((90, 90)), text]) for text in ("x", typed))
    tokenizer = model.reference.processor.tokenizer
    for token in tokenizer.encode(typed):
        assert reply.prompt_token_ids.count(token) == plain.prompt_token_ids.count(token)
    assert typed in tokenizer.decode(reply.prompt_token_ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("part", "extra", "complaint"),
    [
        (sound(1), {}, "does not take audio"),
        (noise((3000, 10)), {}, "processor refuses this image: .*aspect ratio"),
        (noise((90, 90)), {"max_pixels": 10**9}, "may only lower"),
        (noise((90, 90)), {"do_normalize": False}, "does not let requests set it"),
    ],
    ids=["kind", "shape", "larger", "unknown option"],
)
def test_what_the_model_cannot_take_is_named(served, part, extra, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        ask(served, [part], mm_processor_kwargs=extra)


def test_the_list_of_models_says_what_it_takes(served):
    assert served.client.models.list().data[0].input_modalities == ["text", "image", "video"]


def test_a_forced_call_needs_no_parser(served):
    request = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = served.chat(user(noise((90, 90)), "Weather?"), max_tokens=300, **request).choices
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])


def test_only_encoders_and_decoders_load_torch_or_the_checkpoints_code(served):
    def has_torch(process):
        return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()

    assert has_torch(served.child("encoder"))
    for role in ("gateway", "preprocessor"):
        service = served.child(role)
        assert not any(map(has_torch, [service, *service.children(recursive=True)]))
    commands = {line.split()[-1] for line in served.witness.read_text().splitlines()}
    assert commands & {"encoder", "decoder", "gateway", "preprocessor"} == {"encoder", "decoder"}
    assert " serve " not in served.witness.read_text()


@pytest.mark.slow
def test_verify_compares_it_with_transformers(served, model, tmp_path):
    against = ["--url", served.url, "--no-sight", "--against", "transformers"]
    done = run_chiasm("verify", model.folder, *against, "--json", tmp_path / "report.json")
    assert done.returncode == 0, done.stdout
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    passed = {check["name"] for check in checks if check["result"] == "pass"}
    assert {"tower: image", "tower: video", "transformers: an image", "batched"} <= passed


def test_answers_are_right_without_redis(served, model):
    parts = [noise((310, 120), 22), "and", noise((120, 310), 23)]
    served.redis.kill()
    with served.growth("chiasm_decoder_units_total", origin="inline") as inline:
        assert_matches(ask(served, parts), model.reference, parts)
        assert inline() == 2


@pytest.mark.slow
def test_a_prefiller_reads_the_image(model):
    parts = [noise((448, 320)), "Describe this. " * 12]
    options = {"prefillers": 1, "max_model_len": 2048, "max_decoder_prefill_tokens": 32}
    with Serve(model.folder, **options) as stack:
        stack.wait_ready()
        wait_until(lambda: stack.metric("chiasm_peers", role="prefiller", state="ready"))
        assert_matches(ask(stack, parts), model.reference, parts)
        assert stack.metric("chiasm_remote_prefills_total", outcome="done") == 1
        assert stack.metric("chiasm_decoder_units_total", service="decoder") == 0


@pytest.mark.large
@pytest.mark.parametrize("layout", ["tensor", "pipeline", "data"])
def test_two_workers(model, layout):
    with Serve(model.folder, **IN_CHUNKS, **{f"{layout}_parallel_size": 2}) as stack:
        stack.wait_ready()
        parts = [noise((300, 200)), "and", noise((130, 250), 1), "What?"]
        assert_matches(ask(stack, parts), model.reference, parts)
