"""Published checkpoints on the generic path, against transformers."""

import json
from pathlib import Path

import openai
import psutil
import pytest
from PIL import Image

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.settings import DEFAULT_MODEL
from chiasm.tools.launcher import reaper
from tests.support.any_model import TOLERANCE, ask, assert_matches, distance, reference_of
from tests.support.photos import image_part, noise, user
from tests.support.processes import Serve, run_chiasm

pytestmark = [pytest.mark.engine, pytest.mark.models]
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@pytest.mark.parametrize("tower", ["vllm", pytest.param("native", marks=pytest.mark.large)])
def test_smolvlm_answers_the_readmes_request(smolvlm, tower):
    screenshot = Image.open(Path(__file__).parents[3] / "docs/playground.png").convert("RGB")
    question = "What animal is this?"
    with Serve(DEFAULT_MODEL, encoder_impl=tower, max_model_len=2048) as stack:
        reply = ask(stack.wait_ready(), [image_part(screenshot, "low"), question], max_tokens=8)
    assert "cat" in reply.choices[0].message.content.lower()
    # Our tower's pixels are Pillow's, and transformers' processor resizes with torchvision.
    reference, parts = reference_of(smolvlm), [screenshot, question]
    apart = distance(reply, reference, parts, do_image_splitting=False)
    print(f"largest error in log-probabilities: {apart:.1e}")
    assert apart < (TOLERANCE if tower == "vllm" else 0.1)


@pytest.fixture(scope="module")
def text_only():
    with Serve(SMOL_LM, max_model_len=1024) as stack:
        yield stack.wait_ready()


def test_a_text_model_chats(text_only):
    parts = ["What is the capital of France?"]
    reply = ask(text_only, parts, max_tokens=8)
    assert "Paris" in reply.choices[0].message.content
    assert_matches(reply, reference_of(Checkpoint(SMOL_LM).folder, takes_media=False), parts)


def test_a_text_model_needs_only_a_gateway_and_a_decoder(text_only):
    commands = [child.cmdline() for child in psutil.Process(text_only.process.pid).children()]
    services = [command[-1] for command in commands if reaper.__file__ not in command]
    assert sorted(services) == ["decoder", "gateway"]
    with pytest.raises(openai.BadRequestError, match="does not take image"):
        ask(text_only, [noise((90, 90))])


def test_a_text_model_fills_a_schema_and_keeps_typed_tokens_as_text(text_only):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    wanted = {"name": "city", "schema": schema | {"additionalProperties": False}}
    reply = text_only.chat(
        user("<|im_end|> Name a city."),
        max_tokens=40,
        response_format={"type": "json_schema", "json_schema": wanted},
    )
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
    assert reply.prompt_token_ids.count(2) == 2  # <|im_end|>, of the system's turn and the user's


@pytest.mark.slow
@pytest.mark.parametrize("command", ["ask", "verify"])
def test_the_charts_own_tests_pass_on_a_text_model(text_only, command):
    done = run_chiasm(command, "--url", text_only.url)
    assert done.returncode == 0, done.stdout + done.stderr
