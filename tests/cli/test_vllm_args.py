"""Command lines written for `vllm serve`. The first ones are those of vLLM's recipes."""

import os
import re
import shlex
import shutil
from operator import attrgetter
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from chiasm.cli.flags import flag
from chiasm.cli.main import build_app
from chiasm.decoder.engine.parser import parse_engine_args
from chiasm.decoder.engine.vllm_flags import note_unneeded
from chiasm.decoder.settings import DecoderOptions, DecoderSettings
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import free_port
from chiasm.tools.launcher import main as launcher
from chiasm.tools.launcher.settings import ServeSettings
from tests.support.engine_args import engine_args
from tests.support.processes import run_chiasm

EAGLE = {"model": "some/draft", "method": "eagle3", "num_speculative_tokens": 3}
# Each with the settings that it changes, and some of the engine's.
LINES = [
    (
        "moonshotai/Kimi-K2.5 -tp 8 --mm-encoder-tp-mode data --tool-call-parser kimi_k2 "
        "--compilation_config.pass_config.fuse_allreduce_rms true --reasoning-parser kimi_k2 "
        "--enable-auto-tool-choice --block-size=1 --trust-remote-code",
        {"tensor_parallel_size": 8, "reasoning_parser": "kimi_k2", "tool_call_parser": "kimi_k2"}
        | {"trust_remote_code": True},
        {"block_size": 1, "compilation_config.pass_config.fuse_allreduce_rms": True},
    ),
    (
        "moonshotai/Kimi-K2.5 --tensor-parallel-size 8 --trust-remote-code --speculative-config "
        """'{"model": "some/draft", "method": "eagle3", "num_speculative_tokens": 3}'""",
        {"tensor_parallel_size": 8, "trust_remote_code": True},
        {"speculative_config": EAGLE},
    ),
    (
        "Qwen/Qwen3-VL-235B-A22B-Instruct-FP8 --tensor-parallel 4 --limit-mm-per-prompt.video 0 "
        "--async-scheduling --gpu-memory-utilization 0.95 --max-num-seqs 128",
        {"tensor_parallel_size": 4, "max_videos": 0, "gpu_memory_utilization": 0.95},
        {"async_scheduling": True, "max_num_seqs": 128},
    ),
    (
        "Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel --language-model-only "
        "--reasoning-parser qwen3 --no-enable-prefix-caching --mm-processor-cache-type shm",
        {"enable_expert_parallel": True, "reasoning_parser": "qwen3"}
        | {"max_images": 0, "max_videos": 0, "max_audios": 0, "data_parallel_size": 8},
        {"enable_prefix_caching": False},
    ),
    (
        """Qwen/Qwen3.5-27B --media-io-kwargs '{"video": {"num_frames": -1}}' --dtype half """
        """--limit-mm-per-prompt '{"image": {"count": 3, "width": 9}, "audio": 0}' -O2 """
        "--max_model_len 32k --served-model-name a b --mm-processor-kwargs.size.longest_edge 9 "
        """--mm-processor-kwargs.fps=1 --allowed-origins '["*"]'""",
        {"dtype": "float16", "max_images": 3, "max_model_len": 32000, "allowed_origins": ["*"]}
        | {"served_model_name": ["a", "b"], "max_audios": 0}
        | {"mm_processor_kwargs": {"size": {"longest_edge": 9}, "fps": 1}},
        {"optimization_level": "2"},
    ),
    (
        "some/model --max-model-len auto --engine-args '--seed 3' --enable-lora --lora-modules "
        """a=./a '{"name": "b", "path": "./b"}'""",
        {"lora_modules": ["a=./a", "b=./b"]},
        {"max_model_len": -1, "seed": 3, "enable_lora": True},
    ),
]


@pytest.fixture
def parse(monkeypatch):
    def settings_of(line):
        seen = []
        monkeypatch.setattr(launcher, "serve", seen.append)
        result = CliRunner().invoke(
            build_app("serve"), ["serve", *shlex.split(line)], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return seen[0][0].settings

    return settings_of


@pytest.mark.parametrize(("line", "own", "engine"), LINES, ids=range(len(LINES)))
def test_a_line_means_what_it_does_to_vllm(parse, line, own, engine):
    settings = parse(line)
    assert settings.model_dump(exclude_defaults=True, exclude={"engine_args"}) == own | {
        "model": line.split()[0]
    }
    args = parse_engine_args(settings.engine_args)
    assert {name: attrgetter(name)(args) for name in engine} == engine


def test_the_model_may_follow_the_flags(parse):
    settings = parse("--served-model-name a --trust-remote-code some/model --port 9")
    assert (settings.model, settings.served_model_name) == ("some/model", ["a"])


def test_a_value_may_look_like_a_flag(parse):
    assert parse("some/model --api-key -x1 y2 --port 9").api_key == ["-x1", "y2"]


def test_a_config_file_yields_to_the_line(parse, tmp_path):
    text = "model: some/model\r\nport: 1\r\nserved_model_name: [a, b]\r\nenforce-eager: true\r\n"
    (tmp_path / "vllm.yaml").write_text(text, encoding="utf-8-sig")
    settings = parse(f"--config {tmp_path}/vllm.yaml --port 2")
    assert (settings.model, settings.port) == ("some/model", 2)
    assert settings.served_model_name == ["a", "b"]
    assert parse_engine_args(settings.engine_args).enforce_eager


def test_an_unneeded_flag_gets_one_line(parse, caplog):
    note_unneeded.cache_clear()
    assert not parse("a/b --enable-auto-tool-choice --enable-auto-tool-choice").engine_args
    (line,) = caplog.messages
    assert line.startswith("--enable-auto-tool-choice is not needed")


def test_a_tuned_family_needs_no_code_and_no_parser(tiny, tmp_path, caplog):
    note_unneeded.cache_clear()
    settings = DecoderSettings(trust_remote_code=True, tool_call_parser="kimi_k2")
    with patch.dict(os.environ):
        assert not engine_args(tiny("kimi-k2.5"), tmp_path, settings).trust_remote_code
    for name in ("--tool-call-parser", "--trust-remote-code"):
        assert f"{name} is not needed" in caplog.text


def test_overrides_reach_the_text_model_and_engine_arguments_win(parse, tiny, tmp_path):
    line = """a/b --hf-overrides '{"text_config": {"max_position_embeddings": 99}}' -tp 2"""
    given = parse(f"{line} --engine-args '-tp 1'")
    settings = DecoderSettings(**given.model_dump(include=set(DecoderOptions.model_fields)))
    with patch.dict(os.environ):
        args = engine_args(tiny("qwen3.5"), tmp_path, settings)
        assert args.create_model_config().hf_text_config.max_position_embeddings == 99
    assert args.tensor_parallel_size == 1


@pytest.mark.parametrize("has_weights", [True, False], ids=["weights at hand", "before fetching"])
@pytest.mark.slow
def test_all_that_cannot_be_honoured_is_refused_in_one_line(tiny, tmp_path, has_weights):
    left_out = shutil.ignore_patterns(*[] if has_weights else ["*.safetensors"])
    model = shutil.copytree(tiny("aria"), tmp_path / "model", ignore=left_out)
    faults = (
        "--root-path k --max-modle-len 9 --limit-mm-per-prompt.smell 1 --tokenizer t "
        "--max-imagse 2 --engine-args=--trust-remote-code"
    )
    result = run_chiasm("serve", model, "--port", free_port(), *faults.split())
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    for part in ("--root-path", "is it --max-model-len?", "--limit-mm-per-prompt", "--tokenizer"):
        assert part in line
    assert "is it --max-images?" in line  # a flag that vLLM does not have


@pytest.mark.parametrize(
    "text",
    [
        "--mm-processor-kwargs {}",
        "--override-generation-config.temperature 0",
        "--download-d /somewhere",
        "--structured-outputs-config.backend outlines",
        "--hf-overrides.vision_config.depth 1",
        "--max-num-seqs many",
    ],
)
def test_engine_arguments_that_would_do_nothing_are_refused(text):
    with pytest.raises(StartupError, match=re.split("[ .]", text)[0]):
        parse_engine_args(text)


def test_help_is_grouped_and_cuts_off_no_name(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = run_chiasm("serve", "--help").stdout
    assert set(map(flag, ServeSettings.model_fields)) - {"--model"} <= set(text.split())
    assert (
        text.index("\nDecoders:") < text.index("--tensor-parallel-size") < text.index("\nEmbedding")
    )
    assert max(map(len, text.splitlines())) <= 80
