"""Services of two releases work together only while these identities stay as they are."""

from dataclasses import fields, is_dataclass, replace

import pytest
from PIL.Image import Resampling

from chiasm.cache import keys
from chiasm.models import identity
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.registry import load_family
from tests.support.checkpoints import FAMILY_NAMES, QWEN_NAMES

# What the code of commit ffbe674 gives.
RELEASED_CONFIG_IDS = {
    "kimi-vl": "dd2a8e57a503450fe15d4c6c5bd5cd53761240ad5c479599174c547431d14756",
    "kimi-k2.5": "4b6acf216f0272d33d10c8c665372f0591682b418cfd069fe20d87ba70ead78c",
    "aria": "fda6428f1d8196ac2ba12c56da6670af75ca3844f0bf6df37a794518613af807",
    "smolvlm": "f6afe2e3300acf518061a7d2a872c0d5f2a97f9603c37a6687277d28a4bfac04",
}
RELEASED_SMOLVLM2 = [
    "aa275f4667ab50112879307084e145bd8a82eb9e0bafaeadba1cb2c08fe50fac",
    "8343937398aa207ccc9c2ae08af7ba9047a2657bc1ab319c59bda7fccbd7d7b2",
    "52eb6655acac0eeccc129bee9d0b6f8757929193bddeb5326fa59ea18633943c",
    "37dfd8b80dc6d1fd5c5988aac565cff94b3133daf2dabd90477f0b5d7a033e8e",
]


@pytest.mark.parametrize("name", RELEASED_CONFIG_IDS)
def test_a_config_id_is_the_released_one_whatever_the_reprs_say(tiny, monkeypatch, name):
    family = load_family(Checkpoint(str(tiny(name))))
    for settings in (family.media, family.vision.config):
        monkeypatch.setattr(type(settings), "__repr__", lambda _: "another")
    assert identity.config_id(family) == RELEASED_CONFIG_IDS[name]


def test_a_real_models_identities_are_the_released_ones_in_any_cache_format(smolvlm, monkeypatch):
    monkeypatch.setattr(keys, "FORMAT_VERSION", 99)
    checkpoint = Checkpoint(str(smolvlm))
    family = load_family(checkpoint)
    assert [
        identity.config_id(family),
        identity.tokenizer_id(checkpoint, family),
        identity.embedding_fingerprint(checkpoint, family, "float32"),
        identity.weights_id(checkpoint),
    ] == RELEASED_SMOLVLM2


def with_each_field_changed(settings):
    for field in fields(settings):
        if field.name == "resizer":  # a request's choice; test_resizing.py holds it in the keys
            continue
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
    for settings in (family.media, family.vision.config):
        changed = list(with_each_field_changed(settings))
        assert len({settings.identity, *(other.identity for other in changed)}) == len(changed) + 1
