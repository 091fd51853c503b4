"""Token counts, against those that vLLM's and transformers' processors give for the same sizes."""

import json
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from chiasm.gateway.prompt.conversation import Turn, render
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.prompt.tokens import tokenize
from chiasm.gateway.request import Media
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.media import Clip
from chiasm.runtime.errors import InvalidRequest
from chiasm.runtime.settings import CacheSettings
from tests.support.checkpoints import FAMILY_NAMES, tower_sizes, write_checkpoint
from tests.support.towers import cut, encode, family_of, runner_of

SIZES = [
    *[(1, 1), (28, 28), (29, 29), (224, 224), (640, 480), (896, 896), (1000, 1000), (1280, 720)],
    *[(1920, 1080), (1080, 1920), (4032, 3024), (8000, 100)],
]
# Aria's units when split at 980 and at 490: the whole image, and the crops of the grid of two to
# eight that is nearest in shape. Worked out by the authors' rule, from which transformers' differs.
ARIA_SPLITS = {
    (1, 1): (1 + 2 * 2, 1 + 2 * 2),
    (224, 224): (1 + 2 * 2, 1 + 2 * 2),
    (640, 480): (1 + 3 * 2, 1 + 3 * 2),
    (896, 896): (1 + 2 * 2, 1 + 2 * 2),
    (1000, 1000): (1 + 2 * 2, 1 + 2 * 2),
    (1280, 720): (1 + 2 * 1, 1 + 2 * 1),
    (1920, 1080): (1 + 2 * 1, 1 + 4 * 2),  # the finer grid, since the image fills over half of it
    (1080, 1920): (1 + 1 * 2, 1 + 2 * 4),
    (4032, 3024): (1 + 3 * 2, 1 + 3 * 2),
    (8000, 100): (1 + 8 * 1, 1 + 8 * 1),
}
SIDES = st.one_of(st.integers(1, 60), st.integers(1, 9000), st.integers(1, 65535))


def prompt_tokens(model, layouts):
    parts = [Media("image", "", False, "")] * len(layouts)
    prompt = render(model, [Turn("user", parts)], {})
    return tokenize(prompt, layouts, model.tokenizer, model.family.chat, 10**6)


def kimi_unit(size, max_patches, max_side):
    """The height, width and tokens that vLLM's Kimi processor gives. Its limits are in patches."""
    from vllm.transformers_utils.processors.kimi_k25_vision_fused import navit_resize_image

    resized = navit_resize_image(*size, 14, 2, max_patches, max_side, None)
    height, width = (
        resized[f"new_{side}"] + resized[f"pad_{side}"] for side in ("height", "width")
    )
    return height, width, resized["num_tokens"]


def test_kimi(tiny, tmp_path):
    larger = write_checkpoint("kimi-vl", tmp_path, preprocessor_config={"in_token_limit": 16384})
    vl, larger_vl, k25 = (family_of(f).media for f in (tiny("kimi-vl"), larger, tiny("kimi-k2.5")))
    # Kimi-VL's rotary table ends before 512 patches, so its longest side is 510.
    limits = [(vl, 4096, 510), (larger_vl, 16384, 510), (k25, 16384, 512)]
    for size in SIZES:
        for rules, max_patches, max_side in limits:
            (unit,) = rules.plan_image(size).layout.units
            assert (unit.height, unit.width, unit.num_rows) == kimi_unit(
                size, max_patches, max_side
            )
        assert k25.plan_video(Clip(size, 4, 2)).layout.num_rows == kimi_unit(size, 4096, 512)[2]


@pytest.mark.parametrize("num_frames", [4, 5, 7, 9])
@pytest.mark.parametrize("size", [(40, 36), (4000, 2200)])
def test_qwen_sizes_a_clip_as_transformers_does(tiny, size, num_frames):
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

    rules = family_of(tiny("qwen3-vl")).media
    limits = (rules.step, rules.min_clip_pixels, rules.max_clip_pixels)
    unit = rules.plan_video(Clip(size, num_frames, 2)).layout.units[0]
    assert (unit.height, unit.width) == smart_resize(num_frames, *size[::-1], 2, *limits)


def test_kimi_k25_video_chunks(tiny):
    layout = family_of(tiny("kimi-k2.5")).media.plan_video(Clip((640, 360), 150, 30)).layout
    units = [(u.frames, u.height // 14, u.width // 14, u.num_rows) for u in layout.units]
    assert units == [(4, 26, 46, 299), (4, 26, 46, 299), (2, 26, 46, 299)]


@pytest.mark.parametrize("width", [2048, 4096, 5120])
def test_a_phones_photo_fits_a_cache_entry_at_qwens_published_widths(tiny, tmp_path, width):
    folder = shutil.copytree(tiny("qwen3-vl"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["out_hidden_size"] = width
    (folder / "config.json").write_text(json.dumps(config))
    (unit,) = family_of(folder).media.plan_image((4032, 3024)).layout.units
    float32_bytes = unit.num_rows * 4 * width * 4  # the input, and three deepstack levels
    assert 0.9 < float32_bytes / CacheSettings().cache_max_entry_bytes <= 1


@pytest.mark.parametrize("size", SIZES)
def test_aria(tiny, reference, size):
    image = Image.new("RGB", size, "white")
    expected = reference("aria").inputs(("user", image))
    placeholder = reference("aria").model.config.image_token_index
    ((shape, pixels),) = cut(family_of(tiny("aria")).media.plan_image(size), image)
    assert shape.num_rows == (expected["input_ids"] == placeholder).sum()
    real_area = Image.fromarray(expected["pixel_mask"][0].bool().numpy()).getbbox()
    assert Image.fromarray(pixels[0]).getbbox() == real_area


def test_aria_split(tiny):
    rules = family_of(tiny("aria")).media
    for size, counts in ARIA_SPLITS.items():
        for side, rows, count in zip((980, 490), (256, 128), counts, strict=True):
            split = rules.with_options({"split_image": True, "max_image_size": side})
            assert [u.num_rows for u in split.plan_image(size).layout.units] == [rows] * count, size


def test_smolvlm(smolvlm, smolvlm_reference):
    model = ServedModel.load(GatewayOptions(model=str(smolvlm)))
    for size in SIZES:
        expected = smolvlm_reference.inputs(("user", Image.new("RGB", size)))["input_ids"][0]
        layout = model.family.media.plan_image(size).layout
        assert layout.num_rows == (expected == smolvlm_reference.model.config.image_token_id).sum()
        assert list(prompt_tokens(model, [layout]).token_ids) == expected.tolist(), size


@pytest.fixture(scope="module", params=[*FAMILY_NAMES, "qwen3.5"])
def shallow(request, tmp_path_factory):
    """With no layers, a tower is quick at any size, and still makes its rows."""
    folder = tmp_path_factory.mktemp("shallow")
    write_checkpoint(request.param, folder, config=tower_sizes(num_hidden_layers=0, depth=0))
    return ServedModel.load(GatewayOptions(model=str(folder))), runner_of(folder)


@settings(max_examples=12)
@given(st.tuples(SIDES, SIDES).filter(lambda size: size[0] * size[1] < 10**7), st.booleans())
@example((1, 1), False)
@example((65535, 1), False)
@example((3, 9000), False)
def test_count_equals_placeholders_equals_rows(shallow, size, low):
    model, runner = shallow
    rules = model.family.media.cheapest() if low else model.family.media
    plan = rules.plan_image(size)
    embeddings = encode(runner, cut(plan, Image.new("RGB", size)))
    tokens = prompt_tokens(model, [plan.layout])
    assert [len(embedding) for embedding in embeddings] == [rows for _, rows in tokens.spans]
    assert tokens.token_ids.count(model.family.chat.placeholder_id) == plan.layout.num_rows > 0
    assert sum(map(len, embeddings)) == plan.layout.num_rows


@settings(max_examples=400)
@given(st.tuples(SIDES, SIDES))
@example((7291, 503))
def test_the_encoder_and_the_decoder_take_every_unit(shallow, size):
    rules = shallow[0].family.media
    for unit in (
        rules.plan_image(size).layout.units + rules.cheapest().plan_image(size).layout.units
    ):
        assert rules.makes(unit)
        assert unit.num_rows <= rules.max_unit_rows


@pytest.mark.parametrize(
    ("family", "options", "rows"),
    [
        # 91 x 51 patches shrink by the root of 256 / 4641, to 300 x 169 pixels.
        ("kimi-vl", {"in_token_limit": 256}, 11 * 7),
        ("kimi-k2.5", {"in_patch_limit": 256}, 11 * 7),
        ("aria", {"max_image_size": 490}, 128),
        # 1280 x 720 shrinks by the root of 921600 / 65536, to 341 x 192, and down to whole tokens.
        ("qwen3-vl", {"max_pixels": 65536}, 10 * 6),
        ("smolvlm", {"do_image_splitting": False}, 81),
        ("smolvlm", {"size": {"longest_edge": 768}}, 5 * 81),
    ],
)
def test_options_change_the_layout_and_the_source_key(tiny, family, options, rows):
    rules = family_of(tiny(family)).media
    assert rules.with_options(options).plan_image((1280, 720)).layout.num_rows == rows
    assert repr(rules.with_options(options)) != repr(rules) == repr(rules.with_options({}))


@pytest.mark.parametrize(
    ("family", "options", "problem"),
    [
        ("kimi-vl", {"in_token_limit": 4097}, "in_token_limit: the most .* 4096"),
        ("kimi-k2.5", {"max_pixels": 9}, "max_pixels: .* takes: fps, max_frames, in_patch_limit"),
        ("qwen3-vl", {"min_pixels": 9000, "max_pixels": 8000}, "min_pixels: it is over"),
        ("aria", {"max_image_size": 500}, "490 or 980"),
        ("aria", {"split_image": "no"}, "split_image: .*boolean"),
        ("smolvlm", {"size": {"longest_edge": 2305}}, "2304"),
    ],
)
def test_bad_options_are_named(tiny, family, options, problem):
    with pytest.raises(InvalidRequest, match=problem):
        family_of(tiny(family)).media.with_options(options)
