"""`chiasm check` and `chiasm tiny-model`."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from chiasm.cli.main import build_app
from chiasm.models import identity
from chiasm.models.checkpoint.files import Checkpoint
from tests.support.checkpoints import FAMILY_NAMES, QWEN_NAMES, write_checkpoint
from tests.support.processes import run_chiasm
from tests.support.towers import family_of, runner_of


def rewrite_tensors(folder, change):
    """Joins the shards into one file, after `change` has had the tensors."""
    tensors = {}
    for shard in folder.glob("*.safetensors*"):
        if shard.suffix == ".safetensors":
            tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    save_file(change(tensors), folder / "model.safetensors")


def fingerprint(folder, dtype="float32"):
    return identity.embedding_fingerprint(Checkpoint(str(folder)), family_of(folder), dtype)


def invoke(*arguments):
    """Runs a command that must succeed in this process, and returns its output."""
    result = CliRunner().invoke(build_app(), list(map(str, arguments)))
    assert result.exit_code == 0, (result.exception, result.output)
    return result.output


@pytest.mark.parametrize(
    "arguments", [*([name] for name in FAMILY_NAMES + QWEN_NAMES), ["kimi-k2.5", "--int4"]]
)
def test_a_tiny_model_is_known_as_its_family(arguments, tmp_path):
    invoke("tiny-model", *arguments, tmp_path)
    report = invoke("check", tmp_path)
    assert re.search(rf"Family: +{arguments[0]}\n", report)
    assert "head size 72" in report


# transformers has no Kimi-VL. Its reference loads the tiny one's tensors under Kimi-K2.5's names.
@pytest.mark.parametrize("family", [f for f in FAMILY_NAMES + QWEN_NAMES if f != "kimi-vl"])
def test_the_tensors_that_transformers_makes_from_a_config_pass(family, tmp_path):
    """A tiny model is written from the list that `check` compares with, so it cannot test it."""
    folder = write_checkpoint(family, tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "saved")
    for shard in folder.glob("*.safetensors*"):
        shard.unlink()
    tensors = load_file(shutil.move(tmp_path / "saved" / "model.safetensors", folder))
    assert f"All {len(tensors):,} tensors match" in invoke("check", folder)


def test_the_seed_decides_the_weights(tmp_path):
    def weights(name, seed):
        return (
            write_checkpoint("smolvlm", tmp_path / name, seed) / "model.safetensors"
        ).read_bytes()

    assert weights("a", 1) == weights("b", 1) != weights("c", 2)


def test_a_tiny_model_overwrites_nothing(tmp_path):
    (tmp_path / "config.json").write_text("precious")
    assert "is not empty" in run_chiasm("tiny-model", "aria", tmp_path).stderr
    assert (tmp_path / "config.json").read_text() == "precious"


def test_a_hub_model_is_checked_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    result = run_chiasm("check", "HuggingFaceTB/SmolVLM-256M-Instruct")
    assert result.returncode == 0, result.stderr
    assert "<image>, id 49190" in result.stdout
    assert re.search(r"1920x1080 +13 +832 +0.91 MiB", result.stdout)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 20_000_000


def test_every_wrong_tensor_is_named(tmp_path):
    layer = "language_model.model.layers.1"

    def damage(tensors):
        del tensors[f"{layer}.mlp.experts.7.up_proj.weight"]
        return tensors | {
            "vision_tower.encoder.blocks.0.wo.bias": torch.zeros(3),
            "audio_tower.weight": torch.zeros(1),
            f"{layer}.self_attn.rotary_emb.inv_freq": torch.zeros(64),
        }

    rewrite_tensors(write_checkpoint("kimi-vl", tmp_path), damage)
    result = run_chiasm("check", tmp_path)
    assert result.returncode == 1
    assert f"missing: {layer}.mlp.experts.7.up_proj.weight" in result.stdout
    assert "misshapen: vision_tower.encoder.blocks.0.wo.bias is [3], not [144]" in result.stdout
    assert "unexpected: audio_tower.weight" in result.stdout
    assert "3 problems" in result.stderr


@pytest.mark.parametrize("keep_bytes", [None, 20, -1000])
def test_a_missing_or_cut_shard_is_named(tmp_path, keep_bytes):
    shard = write_checkpoint("kimi-vl", tmp_path) / "model-00001-of-00003.safetensors"
    content = shard.read_bytes()
    shard.unlink()
    if keep_bytes:
        shard.write_bytes(content[:keep_bytes])
    result = run_chiasm("check", tmp_path)
    (line,) = result.stderr.splitlines()
    assert shard.name in line


def test_an_older_aria_revision_is_the_same_model(tiny, tmp_path):
    def older(name):
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
        name = name.replace("layer_norm_kv", "ln_kv").replace("feed_forward", "ffn")
        return name.replace("projector.layer_norm.", "projector.ln_ffn.")

    write_checkpoint("aria", tmp_path)
    rewrite_tensors(tmp_path, lambda tensors: {older(name): t for name, t in tensors.items()})
    invoke("check", tmp_path)
    assert fingerprint(tmp_path) == fingerprint(tiny("aria"))


def test_the_fingerprint_follows_weights_dtype_and_preprocessing(tiny, tmp_path):
    def nudge(tensors):
        tensors["multi_modal_projector.linear_2.weight"][-1, -1] += 1
        return tensors

    rewrite_tensors(write_checkpoint("kimi-vl", tmp_path / "nudged"), nudge)
    write_checkpoint("kimi-vl", tmp_path / "mean", preprocessor_config={"image_mean": [0.4] * 3})
    base = tiny("kimi-vl")
    assert fingerprint(write_checkpoint("kimi-vl", tmp_path / "same")) == fingerprint(base)
    others = [
        fingerprint(base, "bfloat16"),
        *(fingerprint(tmp_path / n) for n in ("nudged", "mean")),
    ]
    assert len({fingerprint(base), *others}) == 4


def test_an_encoder_downloads_only_the_towers_shards(tiny, tmp_path, monkeypatch):
    """A scripted hub, since the real one has no small sharded model of these families."""
    source, asked = tiny("kimi-k2.5"), []

    def snapshot_download(name, revision, allow_patterns):
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            asked.append(path.name)
            (tmp_path / path.name).symlink_to(path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    runner_of("owner/model")
    index = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    assert {name for name in asked if name.endswith(".safetensors")} == {
        shard for name, shard in index.items() if not name.startswith("language_model.")
    }
    assert "model-00001-of-00003.safetensors" not in asked
