"""`chiasm serve A B`, and the file of --models."""

import shlex

import pytest
from typer.testing import CliRunner

from chiasm.cli.main import build_app
from chiasm.gateway.fleet.models_file import gateway_models
from chiasm.gateway.settings import GatewaySettings
from chiasm.gateway.tenants import parse_tenants
from chiasm.runtime.errors import StartupError
from chiasm.tools.launcher import main as launcher

FILE = """\
models:
  - model: team/chat
    served_model_name: [chat, gpt]
    tensor-parallel-size: 2
    max_num_seqs: 7
    limit_mm_per_prompt: {image: 3}
    trust_remote_code: true
    mm_processor_kwargs: {fps: 1}
  - model: team/chat
    revision: v2
    served_model_name: chat
    weight: 0.1
    dtype: half
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    def models_of(line, file=b""):
        seen = []
        monkeypatch.setattr(launcher, "serve", seen.extend)
        monkeypatch.chdir(tmp_path)
        (tmp_path / "m.yaml").write_bytes(file)
        words = ["serve", *shlex.split(line)]
        result = CliRunner().invoke(build_app("serve"), words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return seen

    return models_of


def test_the_flags_hold_for_each_model_on_the_line(serve):
    models = serve("team/a ./b --max-model-len 1k --seed 3")
    assert [(m.id, m.names) for m in models] == [("a", ["team/a"]), ("b", ["./b"])]
    for listed in models:
        assert listed.settings.max_model_len == 1000
        assert shlex.split(listed.settings.engine_args) == ["--seed", "3"]


@pytest.mark.parametrize(
    "file",
    [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.encode("utf-16")],
    ids=["plain", "Notepad's", "PowerShell's"],
)
def test_an_entry_wins_over_the_flags(serve, file):
    first, second = serve("--models m.yaml --dtype float32 --seed 3 --port 9", file)
    assert [(m.id, m.names, m.weight) for m in (first, second)] == [
        ("chat", ["chat", "gpt"], 1),
        ("chat@v2", ["chat"], 0.1),
    ]
    own = first.settings
    assert (own.tensor_parallel_size, own.max_images, own.trust_remote_code) == (2, 3, True)
    assert (own.dtype, own.mm_processor_kwargs, own.port) == ("float32", {"fps": 1}, 9)
    assert shlex.split(own.engine_args) == ["--seed", "3", "--max-num-seqs", "7"]
    assert (second.settings.dtype, second.settings.trust_remote_code) == ("float16", False)


@pytest.mark.parametrize(
    ("line", "entries", "complaint"),
    [
        ("a --models m.yaml", "[{model: b}]", "MODEL is of one model"),
        ("a b --served-model-name c", "", "--served-model-name is of one model"),
        ("a --port 9 b", "", "each stand where MODEL does"),
        ("x/a y/a", "", "two models have the id a"),
        ("--models absent.yaml", "", "No such file"),
        ("--models m.yaml", "[]", "at least 1"),
        ("--models m.yaml", "[a/b]", "must hold fields"),
        ("--models m.yaml", "[{revision: a}]", "models.0.model: Field required"),
        ("--models m.yaml", "[{model: a, revision: 1.10}]", "revision: it must be text"),
        ("--models m.yaml", "[{model: a, served_model_name: [no]}]", "it must be text"),
        ("--models m.yaml", "[{model: a, model: b}]", "a field twice"),
        ("--models m.yaml", "[{model: a, api_key: b}]", "api_key holds for all models"),
        ("--models m.yaml", "[{model: a, decoders: 0}]", "a: decoders: Input should be greater"),
        ("--models m.yaml", "[{model: a, weight: -1}]", "weight"),
    ],
)
def test_a_mistake_is_named(serve, line, entries, complaint):
    with pytest.raises(StartupError, match=complaint):
        serve(line, f"models: {entries}".encode())


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [("{model: a}", "needs decoder_peers"), ("{model: a, decoder_peers: b, dtype: c}", "no flag")],
)
def test_a_gateway_refuses_what_it_would_ignore(entry, complaint):
    with pytest.raises(ValueError, match=complaint):
        gateway_models(f"models: [{entry}]".encode(), GatewaySettings())


def test_a_tenants_models_that_were_left_blank_open_none():
    with pytest.raises(ValueError, match=r"tenants\.0\.models"):
        parse_tenants(b"tenants:\n  - name: a\n    keys: [b]\n    models:\n")
