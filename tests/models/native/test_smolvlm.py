import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chiasm.models.checkpoint.files import Checkpoint
from tests.support.photos import noise, photo
from tests.support.towers import cut, encode, family_of, runner_of


@pytest.fixture(scope="module")
def rules(smolvlm):
    return family_of(smolvlm).media


def reference_bytes(values):
    """Undoes the reference's normalisation, which loses nothing."""
    return ((values * 0.5 + 0.5) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("size", [(451, 300), (1, 1), (333, 1001), (3000, 7), (2500, 2499)])
def test_pixels_equal_the_pillow_processors(rules, smolvlm_reference, size, split):
    image = photo("chelsea", size)
    expected = smolvlm_reference.inputs(("user", image), do_image_splitting=split)["pixel_values"][
        0
    ]
    units = cut((rules if split else rules.cheapest()).plan_image(size), image)
    assert np.array_equal(
        np.concatenate([pixels for _, pixels in units]), reference_bytes(expected)
    )


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_tile_counts_equal_the_processors(rules, smolvlm_reference, width, height):
    processor = smolvlm_reference.processor.image_processor
    expected, _, _ = processor.get_number_of_image_patches(height, width)
    assert len(rules.plan_image((width, height)).layout.units) == expected


def test_the_real_tower_matches_when_packed(smolvlm, rules, smolvlm_reference):
    images = [photo("coffee"), noise((90, 200))]
    inputs = smolvlm_reference.inputs(("user", *images), do_image_splitting=False)
    with torch.no_grad():
        (expected,) = smolvlm_reference.model.get_image_features(
            inputs["pixel_values"]
        ).pooler_output
    units = [unit for i in images for unit in cut(rules.cheapest().plan_image(i.size), i)]
    actual = torch.cat(encode(runner_of(smolvlm), units))
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


def test_smolvlm_1_is_the_same_family():
    family = family_of(Checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct").folder)
    assert (family.name, family.language.width) == ("smolvlm", 576)
    assert family.media.plan_image((640, 480)).layout.num_rows == 832
