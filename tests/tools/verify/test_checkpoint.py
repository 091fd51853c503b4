"""`chiasm verify MODEL` passes on sound code, and names the check that each fault breaks."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from chiasm.encoder import model as encoder
from chiasm.encoder.settings import EncoderOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.native.layers import attention
from chiasm.models.native.layers.runner import TowerRunner
from chiasm.tools.verify import checkpoint
from chiasm.tools.verify.report import Report
from tests.support.checkpoints import FAMILY_NAMES
from tests.support.processes import run_chiasm

pytestmark = pytest.mark.models

CHECKS = ["attention: sdpa", "prompt ids", "pixels", "fast resizer", "tower"]


@pytest.fixture
def failures(monkeypatch):
    monkeypatch.setattr(checkpoint, "_measure_speed", lambda *_: None)

    def run(model, dtype="float32"):
        report = Report()
        options = EncoderOptions(model=str(model), dtype=dtype)
        checkpoint.check_checkpoint(report, Checkpoint(str(model)), options)
        assert [check.name for check in report.checks if check.result != "info"] == CHECKS
        return report.failed

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", [*FAMILY_NAMES, "qwen3-vl-moe", "qwen3.5"])
def test_every_family_passes(tiny, failures, family, dtype):
    assert failures(tiny(family), dtype) == []


@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        pytest.param("ibm-granite/granite-docling-258M", marks=pytest.mark.large),
    ],
)
def test_the_command_passes_on_real_weights(model, tmp_path):
    result = run_chiasm("verify", model, "--json", tmp_path / "report.json")
    print(result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["format"], saved["version"], saved["passed"]) == ("chiasm-verify", 1, True)
    checks = {check["name"]: check for check in saved["checks"]}
    assert [name for name, check in checks.items() if check["result"] == "pass"] == CHECKS
    assert checks["speed"]["value"] > 0


def swap_rows_and_columns(monkeypatch):
    patches = TowerRunner.patches

    def swapped(self, units, pixels):
        turned = [
            data.view(unit.height, unit.width, 3).transpose(0, 1).flatten()
            for unit, data in zip(units, pixels, strict=True)
        ]
        return patches(self, units, turned)

    monkeypatch.setattr(TowerRunner, "patches", swapped)
    return ["pixels", "tower"]


def normalise_wrongly(monkeypatch):
    def as_imagenet(vision, *others):
        return TowerRunner(replace(vision, mean=(0.485, 0.456, 0.406), std=(0.23,) * 3), *others)

    monkeypatch.setattr(encoder, "TowerRunner", as_imagenet)
    return ["pixels", "tower"]


def attend_across_images(monkeypatch):
    """Only on large batches, so that the kernel's own check at start does not see it."""

    def leaky(query, key, value, *segments):
        if len(query) > 400:
            segments = [attention.Segments.of([len(x)], x.device) for x in (query, key)]
        return attention.sdpa(query, key, value, *segments)

    monkeypatch.setitem(attention.KERNELS, "sdpa", leaky)
    return ["tower"]


def load_other_weights(monkeypatch):
    """As far from the right ones as a fine-tune's."""
    read = encoder.read_vision_tensors

    def tuned(*arguments):
        torch.manual_seed(0)
        return {k: v + 0.2 * v.std() * torch.randn_like(v) for k, v in read(*arguments).items()}

    monkeypatch.setattr(encoder, "read_vision_tensors", tuned)
    return ["tower"]


FAULTS = [swap_rows_and_columns, normalise_wrongly, attend_across_images, load_other_weights]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_in_half_precision(tiny, failures, monkeypatch, fault):
    expected = fault(monkeypatch)
    assert failures(tiny("qwen3-vl"), "bfloat16") == expected


@pytest.mark.large
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_on_real_weights(smolvlm, failures, monkeypatch, fault):
    expected = fault(monkeypatch)
    assert failures(smolvlm) == expected


def test_a_prompt_that_differs_fails(tiny, failures, monkeypatch):
    monkeypatch.setattr("chiasm.models.native.smolvlm.media.FENCE", "<global-img>")
    assert failures(tiny("smolvlm")) == ["prompt ids"]


def test_only_the_towers_shards_are_needed(tiny, failures, tmp_path):
    whole, folder = Checkpoint(str(tiny("kimi-k2.5"))), tmp_path / "model"
    shutil.copytree(whole.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {k: v for shard in whole.shards for k, v in load_file(whole.folder / shard).items()}
    tower = {k: v for k, v in tensors.items() if not k.startswith("language_model.")}
    save_file(tower, folder / "tower.safetensors")
    shards = {name: ("tower" if name in tower else "absent") + ".safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert failures(folder) == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "give a MODEL"),
        (["--against", "http://127.0.0.1:1"], "--against needs --url"),
        (["--url", "http://127.0.0.1:1", "--dtype", "float16"], "--dtype needs a MODEL"),
        (["a/b", "--no-sight"], "need --url"),
        (["a/b", "--dtype", "int8"], "--dtype: Input should be"),
        (["a/b", "--json", "/no/such/folder/report.json"], "cannot write"),
        (["--url", "localhost"], "cannot ask localhost/v1/models"),
        (["no-such-folder"], "neither a folder nor"),
    ],
)
def test_bad_arguments_get_a_line_and_a_failing_status(arguments, complaint):
    result = run_chiasm("verify", *arguments)
    assert result.returncode == 1
    assert complaint in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_our_tower_is_compared_with_vllms(tiny, tmp_path):
    report = tmp_path / "report.json"
    done = run_chiasm("verify", tiny("qwen3-vl"), "--encoder-impl", "vllm", "--json", report)
    assert done.returncode == 0, done.stdout
    checks = {check["name"]: check for check in json.loads(report.read_text())["checks"]}
    assert (
        checks["our tower: against vLLM's"]["result"] == checks["tower: image"]["result"] == "pass"
    )
    assert checks["our tower: speed"]["value"] > 0
