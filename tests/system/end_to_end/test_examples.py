"""The examples and `chiasm ask`, with real weights."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests.support.photos import photo
from tests.support.processes import run_chiasm

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def example(stack, tmp_path):
    for name in ("chelsea", "rocket"):
        photo(name).save(tmp_path / f"{name}.jpg")

    def run(name, *arguments, input=""):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        options = {"cwd": tmp_path, "env": os.environ | {"CHIASM_URL": stack.url}, "text": True}
        return subprocess.check_output(command, input=input, **options)

    return run


def test_the_readmes_request(stack):
    (code,) = re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "README.md").read_text(), re.S)
    command = [sys.executable, "-c", code.replace("http://127.0.0.1:8000", stack.url)]
    assert "cat" in subprocess.check_output(command, cwd=EXAMPLES.parent, text=True).lower()


def test_describe_photo(example):
    assert "cat" in example("describe_photo", "chelsea.jpg", "What animal is this?")


def test_chat_about_photos(example):
    questions = "Which animal is in the first image?\nIs there a rocket? Answer yes or no.\n"
    output = example("chat_about_photos", "chelsea.jpg", "rocket.jpg", input=questions)
    assert "cat" in output.lower()
    assert "cached-units;desc=2, encoded-units;desc=0" in output.splitlines()[-1]


def test_read_receipt(example, tmp_path):
    receipt = Image.new("RGB", (512, 512), "white")
    lines = "CORNER BAKERY\n\nBread   4.50\nCoffee   3.25\n\nTOTAL   7.75"
    ImageDraw.Draw(receipt).text((60, 60), lines, "black", font_size=44, spacing=16)
    receipt.save(tmp_path / "receipt.png")
    read = json.loads(example("read_receipt", "receipt.png"))
    assert (read["shop"].upper(), read["total"]) == ("CORNER BAKERY", 7.75)


def test_call_tool(example):
    call, answer = example("call_tool", "chelsea.jpg").split("\n", 1)
    diet = re.fullmatch(r"LookUpDiet\((?:cat|dog|horse)\) -> (\w+)", call)[1]
    assert diet in answer.lower()  # which only the tool's result can have told it


def test_ask_fails_when_the_answer_is_not_the_expected_one(stack):
    ask = ["ask", "What colour is the circle?", "--url", stack.url, "--detail", "low", "--expect"]
    assert run_chiasm(*ask, "red").returncode == 0
    assert "does not hold blue" in run_chiasm(*ask, "blue").stderr


@pytest.mark.slow
def test_ask_prints_the_whole_answer_or_says_that_it_was_cut(stack):
    path, question = EXAMPLES.parent / "docs/playground.png", "What animal is this?"
    ask = ["ask", question, path, "--url", stack.url, "--detail", "low"]
    whole = run_chiasm(*ask)
    assert (whole.stdout.endswith(".\n"), whole.stderr) == (True, "")
    # The README's question takes more tokens than a small default limit would allow.
    cut = run_chiasm(*ask, "--max-tokens", "64")
    assert whole.stdout.startswith(cut.stdout.strip())
    assert len(cut.stdout) < len(whole.stdout)
    assert (cut.returncode, cut.stderr) == (0, "The answer was cut off after 64 tokens.\n")
