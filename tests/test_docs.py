"""The manual's links lead somewhere, and its reference covers every flag."""

import re
from typing import get_args

import pytest
import typer.main
from typer.testing import CliRunner

from benchmarks import plot
from chiasm.cli.main import build_app
from chiasm.encoder.settings import EncoderOptions
from chiasm.models.registry import REASONING_FORMATS
from chiasm.tools.plan.cards import CARDS
from chiasm.tools.tiny.command import TINY_MODELS
from chiasm_loadtest.plan import Scenario
from tests.support.manual import PAGES, ROOT

FOLDERS = ["services", "loadtest", "tests", "benchmarks", "examples", "scripts"]
DTYPES = ["auto", "float32", "bfloat16", "float16"]
KERNELS = get_args(EncoderOptions.model_fields["attention_kernel"].annotation)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def parameters(command):
    yield from (parameter for parameter in command.params if not parameter.hidden)
    for subcommand in getattr(command, "commands", {}).values():
        yield from parameters(subcommand)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    files = [f"/{path}" for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    for name in re.findall(r"`([\w/]+/\w+\.py)`", prose(page)):
        assert any(file.endswith(f"/{name}") for file in files), name


def test_the_map_has_every_folder_of_the_package():
    tree = (ROOT / "docs/architecture.md").read_text().split("```")[1]
    package = ROOT / "services/chiasm"
    inits = [*package.glob("*/__init__.py"), *package.glob("*/*/__init__.py")]
    assert [init.parent.name for init in inits if f"{init.parent.name}/" not in tree] == []


def test_the_plot_shows_the_tables_figures():
    assert plot.PLOT.read_text() == plot.draw(), "run make reference"


def test_every_flag_has_help():
    assert [p.name for p in parameters(typer.main.get_command(build_app())) if not p.help] == []


@pytest.mark.parametrize("command", ["ask", "check", "loadtest", "run-batch", "verify"])
def test_the_help_names_each_variable_that_a_command_reads(command):
    options = typer.main.get_command(build_app()).commands[command].params
    variables = [option.envvar for option in options if option.envvar and not option.hidden]
    shown = CliRunner().invoke(build_app(), [command, "--help"]).output
    assert variables
    assert [name for name in variables if name not in shown] == []


@pytest.mark.parametrize(
    ("flag", "choices"),
    [
        ("--scenario", list(Scenario)),
        ("--dtype", DTYPES),
        ("--attention-kernel", KERNELS),
        ("--reasoning-parser", ["auto", "none", *REASONING_FORMATS]),
        ("--role", ["both", "prefill", "decode"]),
        ("--log-level", ["debug", "info", "warning", "error"]),
        ("--log-format", ["json", "text"]),
        ("--detail", ["low", "auto"]),
        ("--card", [card.name for card in CARDS.values()]),
        ("FAMILY", list(TINY_MODELS)),
    ],
)
def test_the_reference_or_the_help_shows_a_flags_choices(flag, choices):
    reference = (ROOT / "docs/configuration.md").read_text()
    descriptions = re.findall(rf"^\| `{flag}` \|.*\|(.*)\|$", reference, re.MULTILINE) or [
        parameter.help
        for parameter in parameters(typer.main.get_command(build_app()))
        if flag in (*parameter.opts, parameter.name.upper())
    ]
    assert descriptions
    for description in descriptions:
        assert set(choices) <= set(re.findall(r"\w[\w.-]*\w", description))
