"""Sound, from a client's file to Qwen2-Audio's answer."""

import json

import numpy as np
import openai
import pytest
from playwright.sync_api import expect

from tests.support.any_model import ask, assert_matches, sound
from tests.support.browser import opened
from tests.support.photos import noise
from tests.support.processes import Serve, run_chiasm, wait_until
from tests.support.recordings import FORMATS, audio_url, recording
from tests.support.replies import CHAT
from tests.system.any_model.checks import ENCODED, IN_CHUNKS, assert_every_kind_matches

pytestmark = [pytest.mark.engine, pytest.mark.models]


@pytest.fixture(scope="module")
def model(architecture):
    return architecture("Qwen2Audio")


@pytest.fixture(scope="module")
def served(model):
    limits = {"max_audio_seconds": 40, "max_audios": 3, "max_audio_bytes": 2**21}
    with Serve(model.folder, **IN_CHUNKS, **limits) as stack:
        yield stack.wait_ready()


def test_sounds_match_transformers(served, model):
    assert_every_kind_matches(served, model)


def test_the_same_samples_in_another_file_are_not_encoded_again(served, model):
    heard = sound(1.5, seed=7)
    with served.growth(ENCODED) as encoded:
        ask(served, [heard])
        in_stereo = audio_url(recording([heard.samples] * 2, heard.rate, "flac"))
        assert_matches(ask(served, ["And", in_stereo]), model.reference, ["And", heard])
        assert encoded() == 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_recording_takes_25_tokens_a_second(served, model, format):
    file = recording([sound(2, rate=48000).samples] * 2, 48000, format)
    placeholder = model.reference.model.config.audio_token_id
    count = ask(served, [audio_url(file)]).prompt_token_ids.count(placeholder)
    assert count == pytest.approx(50, abs=2)


@pytest.mark.browser
def test_the_playground_takes_a_recording(served):
    file = recording([sound(1, seed=10, rate=48000).samples], 48000, "Chrome's webm")
    with opened(served.url) as page, served.growth(ENCODED) as encoded:
        expect(page.locator("#model option")).to_contain_text("(sound)")
        page.set_input_files("#files", {"name": "a.webm", "mimeType": "video/webm", "buffer": file})
        expect(page.locator("#attachments audio")).to_be_visible()
        page.click("#send")
        wait_until(lambda: page.evaluate("1") and encoded() == 1)


def test_the_commands_send_sound_files(served, tmp_path):
    (tmp_path / "note.mp3").write_bytes(recording([sound(1, seed=8).samples], 16000, "mp3"))
    (tmp_path / "other.wav").write_bytes(recording([sound(1, seed=9).samples], 16000))
    part = {"type": "audio_url", "audio_url": {"url": "other.wav"}}
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    with served.growth(ENCODED) as encoded:
        for command in ("ask What? note.mp3", "run-batch -i in.jsonl -o out.jsonl"):
            run_chiasm(*command.split(), "--url", served.url, cwd=tmp_path, check=True)
        assert encoded() == 2


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ([sound(35)], "longer than this model hears"),
        ([sound(41)], "longer than the limit of 40 seconds"),
        ([audio_url(recording(np.zeros((6, 200_000)), 48000))], "413 .* over the limit"),
        ([sound(1)] * 4, "400 .* 4 audios"),
        ([audio_url(b"no sound")], "not audio"),
        ([noise((90, 90))], "does not take image"),
    ],
    ids=["the model's limit", "seconds", "bytes", "count", "damaged", "kind"],
)
def test_what_cannot_be_heard_is_named(served, parts, complaint):
    with pytest.raises(openai.APIStatusError, match=complaint):
        ask(served, parts)
