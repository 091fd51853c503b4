"""Each request in docs/api.md works as it is printed, and its reply has the printed fields."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.clips import Video
from tests.support.documents import pdf
from tests.support.photos import photo
from tests.support.processes import CHIASM

pytestmark = pytest.mark.engine

MANUAL = (Path(__file__).parents[3] / "docs/api.md").read_text()
EXAMPLE = re.compile(r"^#+ ([^\n]+)\n\n```sh\n([^`]+)```\n\n```json\n([^`]+)```", re.MULTILINE)
EXAMPLES = {heading: pair for heading, *pair in EXAMPLE.findall(MANUAL)}


def assert_has_shape(actual, printed):
    assert type(actual) is type(printed)
    if isinstance(printed, dict | list):
        for key in printed if isinstance(printed, dict) else range(len(printed)):
            assert_has_shape(actual[key], printed[key])


@pytest.mark.parametrize(
    "heading",
    [
        "Chat with an image",
        "Structured output",
        "Tool calling",
        "Tool results",
        "Anthropic's API",
        "PDFs",
        "Video",
        "Batches",
    ],
)
def test_a_request_to_copy(stack, tmp_path, heading):
    command, printed = EXAMPLES[heading]
    photo("chelsea").save(tmp_path / "cat.jpg")
    (tmp_path / "report.pdf").write_bytes(pdf("Quarterly report"))
    (tmp_path / "clip.mp4").write_bytes(Video.of([photo("chelsea", (320, 240))] * 3, 3).file)
    command = command.replace("http://127.0.0.1:8000", stack.url)
    command = command.replace('"messages"', '"temperature": 0, "messages"')
    path = {"PATH": f"{Path(CHIASM).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    reply = subprocess.check_output(command, shell=True, cwd=tmp_path, env=os.environ | path)
    assert_has_shape(json.loads(reply), json.loads(printed))
