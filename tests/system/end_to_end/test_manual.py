"""Each request in the manual works as it is printed, and its reply has the printed fields."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import manual
from tests.support.clips import Video
from tests.support.documents import pdf
from tests.support.photos import photo, user
from tests.support.processes import CHIASM

pytestmark = pytest.mark.engine

MANUAL = "\n".join(page.read_text() for page in manual.PAGES)
EXAMPLE = re.compile(r"^#+ ([^\n]+)\n\n```sh\n([^`]+)```\n\n```json\n([^`]+)```", re.MULTILINE)
EXAMPLES = {heading: pair for heading, *pair in EXAMPLE.findall(MANUAL)}


def assert_has_shape(actual, printed):
    assert type(actual) is type(printed)
    if isinstance(printed, dict | list):
        for key in printed if isinstance(printed, dict) else range(len(printed)):
            assert_has_shape(actual[key], printed[key])


@pytest.mark.parametrize("heading", EXAMPLES)
def test_a_request_to_copy(stack, tmp_path, heading):
    command, printed = EXAMPLES[heading]
    photo("chelsea").save(tmp_path / "cat.jpg")
    (tmp_path / "report.pdf").write_bytes(pdf("Quarterly report"))
    (tmp_path / "clip.mp4").write_bytes(Video.of([photo("chelsea", (320, 240))] * 3, 3).file)
    command = command.replace(manual.URL, stack.url)
    command = command.replace('"messages"', '"temperature": 0, "messages"')
    path = {"PATH": f"{Path(CHIASM).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    reply = subprocess.check_output(command, shell=True, cwd=tmp_path, env=os.environ | path)
    assert_has_shape(json.loads(reply), json.loads(printed))


def test_the_stored_turns(stack):
    code = manual.block("python", "agents.md", "previous_response_id")
    code = code.replace('model="chat"', "model=model, max_output_tokens=16")
    exec(code, names := {"client": stack.client, "model": stack.model})
    assert names["second"].usage.input_tokens > names["first"].usage.total_tokens


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # its open file
def test_the_upload(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.pdf").write_bytes(pdf("One", "Two", "Three"))
    exec(manual.block("python", "documents.md", "files.create"), names := {"client": stack.client})
    names["part"]["file"]["detail"] = "low"
    reply = stack.chat(user(names["part"], "What is written here?"), max_tokens=1)
    assert (
        "Page 3:"
        in stack.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()["prompt"]
    )
