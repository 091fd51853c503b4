"""Files as people save them, and adapters that cannot be served."""

import json
import shutil

import pytest
import transformers

from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.adapters import load_adapters
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.errors import StartupError
from chiasm.tools.check import check
from tests.support.checkpoints import FAMILY_NAMES, QWEN_NAMES
from tests.support.finetunes import resave, write_adapter
from tests.support.towers import family_of


@pytest.mark.parametrize("family", ["kimi-k2.5", "aria", "smolvlm", *QWEN_NAMES])
def test_a_resaved_checkpoint_is_whole_and_preprocesses_alike(tiny, family, tmp_path):
    check(str(resave(tiny(family), tmp_path)), None)
    assert family_of(tmp_path).media == family_of(tiny(family)).media


@pytest.mark.parametrize("family", FAMILY_NAMES + QWEN_NAMES)
def test_whole_numbers_may_be_written_with_a_point(tiny, family, tmp_path):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    for path in folder.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    check(str(folder), None)
    original, changed = (
        ServedModel.load(GatewayOptions(model=str(f))) for f in (tiny(family), folder)
    )
    # As text, since 14.0 equals 14.
    assert repr(changed.family.media) == repr(original.family.media)
    assert repr(changed.family.vision.config) == repr(original.family.vision.config)
    assert changed.family.language.tensors() == original.family.language.tensors()


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "../b"}})
    )
    with pytest.raises(StartupError, match="outside its folder"):
        _ = Checkpoint(str(tmp_path)).shards


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["q_proj"], r"vision_model.*in the vision tower or projector; merge it"),
        (r".*modality_projection\.proj", "in the vision tower or projector; merge it"),
        (["lm_head"], "lm_head, which the engine cannot adapt; merge it"),
        (["embed_tokens"], "embed_tokens, which the engine cannot adapt; merge it"),
    ],
)
def test_an_adapter_that_the_engine_would_skip_is_refused(tiny, tmp_path, targets, message):
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny("smolvlm"))
    write_adapter(model, tmp_path, targets)
    with pytest.raises(StartupError, match=message):
        load_adapters([f"mine={tmp_path}"], family_of(tiny("smolvlm")), ["base"])
    with pytest.raises(StartupError, match="is an adapter, not a model"):
        Checkpoint(str(tmp_path))
