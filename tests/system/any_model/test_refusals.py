"""What cannot be served rightly is refused with its cause."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from chiasm.encoder.generic import load_generic_tower
from chiasm.encoder.settings import EncoderOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.split import describe
from chiasm.models.split.processor import Processor
from chiasm.models.split.tower import VllmTower
from chiasm.models.vllm_folder import runs_own_code
from chiasm.runtime.errors import InvalidRequest, StartupError
from tests.support.architectures.tiny import write_tiny
from tests.support.processes import Service, run_chiasm

pytestmark = pytest.mark.models


@pytest.fixture
def folder(architecture, tmp_path):
    return shutil.copytree(architecture("Qwen2_5_VL").folder, tmp_path / "model")


@pytest.fixture
def load(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def as_an_encoder(folder, **options):
        settings = EncoderOptions(model=str(folder), **options)
        return load_generic_tower(tmp_path_factory.mktemp("x"), Checkpoint(str(folder)), settings)

    return as_an_encoder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def test_an_encoder_reads_the_towers_tensors_and_no_others(folder, load):
    names = load_file(folder / "model.safetensors")
    assert load(folder).tower.tensors == sorted(name for name in names if "visual." in name)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"visual.merger.mlp.0.weight": None}, r"no tensor for visual\.merger\.mlp\.0\.weight"),
        ({"visual.merger.mlp.2.weight": torch.ones(128, 999)}, r"would cut visual\.merger\.mlp\.2"),
        ({"visual.extra.weight": torch.ones(2)}, "no module or parameter named 'extra"),
    ],
    ids=["missing", "too large", "unknown"],
)
def test_a_tensor_that_does_not_fit_is_named(folder, load, changes, complaint):
    edit_tensors(folder, changes)
    with pytest.raises(StartupError, match=complaint):
        load(folder)


@pytest.mark.engine
@pytest.mark.slow
def test_a_head_without_weights_stops_the_decoder(folder):
    edit_tensors(folder, {"lm_head.weight": None})
    with Service("decoder", folder, max_model_len=1024) as decoder:
        assert decoder.process.wait(300) == 1
        assert "chiasm: vLLM did not start: the checkpoint has no tensor for" in decoder.log


@pytest.mark.engine
@pytest.mark.slow
def test_a_decoder_starts_without_the_towers_tensors(folder):
    names = [name for name in load_file(folder / "model.safetensors") if "visual." in name]
    edit_tensors(folder, dict.fromkeys(names[1:]) | {names[0]: torch.ones(1)})
    with Service("decoder", folder, max_model_len=1024) as decoder:
        assert decoder.wait_ready().health() == "SERVING"


def test_a_processor_that_rewrites_the_prompt_fails_the_proof(tmp_path, load):
    write_tiny("PaliGemmaForConditionalGeneration", tmp_path)
    with pytest.raises(StartupError, match="spliced from items differs from the processor's own"):
        load(tmp_path)


def test_a_layout_that_depends_on_the_pixels_fails_the_proof(folder, load, monkeypatch):
    def cropping(self, item, modality, process=Processor.process):
        if item.data.any():
            shape = replace(item.shape, width=item.shape.width // 2)
            item = item._replace(shape=shape, data=item.data[: shape.num_bytes])
        return process(self, item, modality)

    monkeypatch.setattr(Processor, "process", cropping)
    with pytest.raises(StartupError, match="depend on its content"):
        load(folder)


def test_items_that_know_their_place_in_the_prompt_are_taken_one_at_a_time(
    folder, load, monkeypatch
):
    """As Molmo 3's do."""

    def numbering(self, text, items, run=Processor.run):
        result = run(self, text, items)
        for tensors in result["mm_kwargs"].get("image", [])[-1:] if len(items) > 1 else ():
            tensors["pixel_values"].data = tensors["pixel_values"].data + 1
        return result

    monkeypatch.setattr(Processor, "run", numbering)
    rules = load(folder).described.family.media
    rules.check_count("video", 2)
    with pytest.raises(InvalidRequest, match="takes 1 at a time"):
        rules.check_count("image", 2)
    with pytest.raises(InvalidRequest, match="one kind of media at a time"):
        rules.check_mix({"image", "video"})


@pytest.mark.parametrize("cut", [slice(1, None), (slice(None), slice(1, None))], ids=str)
def test_a_tower_with_other_rows_or_width_fails_the_proof(folder, load, monkeypatch, cut):
    embed = VllmTower._embed
    monkeypatch.setattr(VllmTower, "_embed", lambda *given: [x[cut] for x in embed(*given)])
    with pytest.raises(StartupError, match="places in a prompt of width 128"):
        load(folder)


def test_cross_attention_is_refused(folder, load):
    transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(
        folder
    )
    with pytest.raises(StartupError, match="cross-attention"):
        load(folder)


def test_keys_cover_the_processors_options_and_the_libraries(folder, load, monkeypatch):
    def config_id(**options):
        return load(folder, **options).described.family.profile.config_id

    usual, real = config_id(), describe.installed_version
    assert config_id() == usual
    others = {config_id(mm_processor_kwargs={"max_pixels": 200 * 200})}
    for library in ("vllm", "transformers"):
        newer = {library: "99"}
        monkeypatch.setattr(describe, "installed_version", lambda n, v=newer: v.get(n) or real(n))
        others.add(config_id())
    assert len(others - {usual}) == 3


def test_a_checkpoints_code_needs_the_flag(folder, load, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    with pytest.raises(StartupError, match="add --trust-remote-code"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_code_that_could_change_is_not_trusted(folder):
    trusting = EncoderOptions(trust_remote_code=True)
    edit_config(folder, auto_map={"AutoConfig": "own.OwnConfig"})
    checkpoint = Checkpoint(str(folder))
    checkpoint.commit, checkpoint.revision = "a" * 40, "main"  # as for a hub id
    with pytest.raises(StartupError, match=f"--revision {'a' * 40}"):
        runs_own_code(checkpoint, trusting)
    checkpoint.revision = checkpoint.commit
    assert runs_own_code(checkpoint, trusting)

    edit_config(folder, auto_map={"AutoConfig": "some/where--own.OwnConfig"})
    with pytest.raises(StartupError, match="takes code from some/where"):
        runs_own_code(Checkpoint(str(folder)), trusting)


@pytest.mark.slow
def test_check_gives_the_verdict_from_the_tensors_headers(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(8 + int.from_bytes(file.read(8), "little"))
        file.truncate(10**8)
    done = run_chiasm("check", folder, check=True)
    assert "640x480 1 391" in " ".join(done.stdout.split())  # 23 by 17 squares of 28 pixels
    assert "passes its proof" in done.stdout
