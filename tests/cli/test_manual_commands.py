"""The manual's commands and files pass the real parsers. Most name models too large to run."""

import re
import shlex

import pytest
import typer.main

from chiasm.cli.main import build_app
from chiasm.cli.models import models_to_serve
from chiasm.decoder.engine.parser import parse_engine_args
from chiasm.gateway.fleet.models_file import gateway_models
from chiasm.gateway.settings import GatewaySettings
from chiasm.gateway.tenants import parse_tenants
from chiasm.tools.launcher.settings import ServeSettings
from tests.support import manual

SCRIPT = "\n".join(manual.blocks("sh")).replace("\\\n", " ")
LINES = re.findall(r"^(?:\w+=\S+ )*(?:\.venv/bin/)?chiasm ([^&\n]+)", SCRIPT, re.MULTILINE)


@pytest.mark.parametrize("line", LINES)
def test_a_command_parses(line, tmp_path, monkeypatch):
    name, *words = shlex.split(line, comments=True)
    monkeypatch.chdir(tmp_path)
    for word in words:
        if re.fullmatch(r"[\w/]+\.(png|jsonl?|yaml)|\./photos", word):
            (tmp_path / word).parent.mkdir(exist_ok=True)
            (tmp_path / word).mkdir() if word == "./photos" else (tmp_path / word).touch()
    command = typer.main.get_command(build_app(name)).commands[name]
    if words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    context = command.make_context(name, words)
    assert not context.args
    parse_engine_args(context.params.get("engine_args") or "")


def test_every_make_target_exists():
    text = "\n".join(page.read_text() for page in manual.PAGES)
    named = set(re.findall(r"(?:^|`)make ([a-z][\w-]+)(?=`|$| +[A-Z#])", text, re.MULTILINE))
    rules = re.findall(r"^([\w -]+):(?!=)", (manual.ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"serve", "test"} <= named <= set(" ".join(rules).split())


@pytest.mark.parametrize(("page", "count"), [("several-models.md", 2), ("documents.md", 3)])
def test_a_file_of_models(page, count, tmp_path):
    (file := tmp_path / "models.yaml").write_text(manual.block("yaml", page, "# models.yaml"))
    listed = models_to_serve(ServeSettings(models=file), [])
    assert len([parse_engine_args(model.settings.engine_args) for model in listed]) == count


def test_a_gateways_file_of_models():
    file = manual.block("yaml", "several-models.md", "decoder_peers").encode()
    assert [model.names for model in gateway_models(file, GatewaySettings())] == [["team/chat"]]


def test_the_file_of_tenants():
    keys = parse_tenants(manual.block("yaml", "tenants-and-tls.md", "# tenants.yaml").encode())
    assert keys.find(b"THIRD").share.name == "indexing"
