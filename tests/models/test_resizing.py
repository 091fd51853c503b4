"""The fast resizer, against Pillow."""

from dataclasses import replace

import numpy as np
import pytest
from cykooz_resizer import CpuExtensions, Resizer
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from PIL.Image import Resampling

from chiasm.models import resizing
from chiasm.models.resizing import resize
from tests.support.checkpoints import FAMILY_NAMES
from tests.support.photos import photo
from tests.support.towers import cut, family_of

SIZES = st.tuples(st.integers(1, 400), st.integers(1, 400))


def speckles(size):
    """Each value is 0 or 255, which is the worst case for a filter that overshoots."""
    values = np.random.default_rng(0).integers(0, 2, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(values * 255)


@given(SIZES, SIZES, st.sampled_from(Resampling))
@example((1920, 1080), (2048, 1152), Resampling.LANCZOS)
@example((65535, 2), (2, 2), Resampling.LANCZOS)
@example((4000, 3), (251, 336), Resampling.BICUBIC)
def test_no_value_is_over_two_levels_from_pillows(old, new, resample):
    image = speckles(old)
    expected = np.asarray(image.resize(new, resample)).astype(int)
    assert np.abs(np.asarray(resize(image, new, resample, "fast")) - expected).max() <= 2
    assert np.array_equal(resize(image, new, resample, "pillow"), expected)


@pytest.mark.parametrize("size", [(980, 551), (2048, 1152)])
def test_processors_without_vector_instructions_give_the_same_pixels(monkeypatch, size):
    """Or two preprocessors would give one file different keys."""

    def plain_resizer():
        resizer = Resizer()
        resizer.cpu_extensions = CpuExtensions.none
        return resizer

    image = speckles((1920, 1080))
    usual = resize(image, size, Resampling.LANCZOS, "fast")
    monkeypatch.setattr(resizing, "Resizer", plain_resizer)
    assert resize(image, size, Resampling.LANCZOS, "fast").tobytes() == usual.tobytes()


@pytest.mark.parametrize("name", [*FAMILY_NAMES, "qwen3-vl"])
def test_every_family_takes_the_choice(tiny, name):
    exact, image = family_of(tiny(name)).media, photo("astronaut", (1901, 1803))
    fast = replace(exact, resizer="fast").with_options({})
    assert fast.cheapest().resizer == "fast"
    ours, pillows = (cut(rules.plan_image(image.size), image) for rules in (fast, exact))
    gaps = [np.abs(a.astype(int) - b) for (_, a), (_, b) in zip(ours, pillows, strict=True)]
    assert 0 < max(gap.mean() for gap in gaps) < 0.05
