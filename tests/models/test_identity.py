"""The hashes by which services know that they hold the same model."""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from PIL.Image import Resampling
from safetensors.numpy import save_file

from chiasm.models import identity
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.registry import load_family
from tests.support.checkpoints import FAMILY_NAMES, QWEN_NAMES, write_checkpoint


def with_each_field_changed(settings):
    for field in fields(settings):
        value = getattr(settings, field.name)
        if is_dataclass(value):
            others = with_each_field_changed(value)
        elif isinstance(value, Resampling):
            others = [Resampling.NEAREST]
        else:
            others = [{1: 1} if isinstance(value, dict) else -1]
        for other in others:
            yield replace(settings, **{field.name: other})


@pytest.mark.parametrize("name", FAMILY_NAMES + QWEN_NAMES)
def test_no_setting_is_left_out_of_an_identity(tiny, name):
    family = load_family(Checkpoint(str(tiny(name))))
    vision = family.vision
    changed = [
        *(replace(family, media=media) for media in with_each_field_changed(family.media)),
        *(
            replace(family, vision=replace(vision, config=config))
            for config in with_each_field_changed(vision.config)
        ),
    ]
    assert len(set(map(identity.config_id, [family, *changed]))) == len(changed) + 1


def test_the_dtype_the_settings_and_the_tower_each_change_the_fingerprint(tiny, tmp_path):
    checkpoint = Checkpoint(str(tiny("smolvlm")))
    retrained = Checkpoint(str(write_checkpoint("smolvlm", tmp_path, seed=1)))
    family = load_family(checkpoint)
    darker = replace(family, vision=replace(family.vision, mean=[0, 0, 0]))
    cases = [
        (checkpoint, family, "float32"),
        (checkpoint, family, "float16"),
        (checkpoint, darker, "float32"),
        (retrained, family, "float32"),
    ]
    assert len({identity.embedding_fingerprint(*case) for case in cases}) == len(cases)


def test_a_fine_tune_of_any_one_tensor_has_other_weights(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensors = {f"layers.{n}.weight": np.zeros(4, "float32") for n in range(600)}

    def weights_id(*changed):
        ones = dict.fromkeys(changed, np.ones(4, "float32"))
        save_file(tensors | ones, tmp_path / "model.safetensors")
        return identity.weights_id(Checkpoint(str(tmp_path)))

    names = sorted(tensors)[300:304]
    assert len({weights_id(), weights_id(), *map(weights_id, names)}) == 1 + len(names)
