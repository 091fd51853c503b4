"""Pixels and embeddings, against each family's reference."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize
from transformers.video_utils import VideoMetadata

from chiasm.models.media import Clip
from tests.support.checkpoints import FAMILY_NAMES, QWEN_NAMES, tower_sizes, write_checkpoint
from tests.support.photos import noise, photo
from tests.support.references import REFERENCES
from tests.support.towers import cut, encode, family_of, runner_of

pytestmark = pytest.mark.models

TOLERANCE = 1e-4
TOWERS = [*FAMILY_NAMES, *QWEN_NAMES]


def units_of(folder, image, **options):
    return cut(family_of(folder).media.with_options(options).plan_image(image.size), image)


def patches_of(folder, units):
    pixels = [torch.tensor(pixels) for _, pixels in units]
    return runner_of(folder).patches([shape for shape, _ in units], pixels)


def assert_towers_match(folder, reference, images, **options):
    runner = runner_of(folder)
    expected = [reference.embed(image, **options) for image in images]
    units = [units_of(folder, image, **options) for image in images]
    alone = torch.cat(encode(runner, units[0]))
    packed = torch.cat(encode(runner, [unit for own in units for unit in own]))
    errors = [(alone - expected[0]).abs().max(), (packed - torch.cat(expected)).abs().max()]
    print(f"largest error {max(errors):.1e} on values up to {expected[0].abs().max():.1f}")
    assert max(errors) < TOLERANCE


@pytest.mark.parametrize("size", [(451, 300), (29, 1000), (2300, 1700), (15, 14)])
@pytest.mark.parametrize("family", TOWERS)
def test_pixels(tiny, reference, family, size):
    image = photo("chelsea", size)
    actual = patches_of(tiny(family), units_of(tiny(family), image))
    # One level of 255 is 0.008, so this is equality of the bytes.
    torch.testing.assert_close(actual, reference(family).patches(image), atol=1e-6, rtol=0)


@pytest.mark.parametrize("family", TOWERS)
def test_embeddings_alone_and_packed(tiny, reference, family):
    images = [photo("chelsea"), noise((130, 950)), noise((20, 9), seed=1)]
    assert_towers_match(tiny(family), reference(family), images)


def test_aria_at_490(tiny, reference):
    images = [photo("rocket"), noise((300, 380))]
    assert_towers_match(tiny("aria"), reference("aria"), images, max_image_size=490)


def test_aria_splits_by_stretching_with_the_whole_image_first(tiny, reference):
    image = photo("rocket", (640, 480))
    units = units_of(tiny("aria"), image, split_image=True, max_image_size=490)
    stretched = np.asarray(image.resize((3 * 490, 2 * 490)))
    crops = [Image.fromarray(c) for row in np.vsplit(stretched, 2) for c in np.hsplit(row, 3)]
    expected = [reference("aria").patches(part, max_image_size=490) for part in [image, *crops]]
    torch.testing.assert_close(
        patches_of(tiny("aria"), units), torch.cat(expected), atol=1e-6, rtol=0
    )


def test_kimi_k25_video_chunks_packed_with_an_image(tiny, reference):
    folder, frames = tiny("kimi-k2.5"), [noise((150, 90), seed) for seed in range(9)]
    units = cut(family_of(folder).media.plan_video(Clip((150, 90), 9, 2)), *frames)
    actual = torch.cat(encode(runner_of(folder), units + units_of(folder, photo("coffee"))))
    media = [frames[:4], frames[4:8], frames[8:], photo("coffee")]
    expected = torch.cat([reference("kimi-k2.5").embed(item) for item in media])
    assert (actual - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    ("size", "num_frames", "fps"),
    [((1920, 1080), 900, 30), ((640, 360), 7, 1), ((90, 50), 3, 25), ((1280, 720), 105, 30)],
)
def test_qwen_takes_transformers_frames_at_its_size(tiny, reference, size, num_frames, fps):
    plan = family_of(tiny("qwen3.5")).media.plan_video(Clip(size, num_frames, fps))
    processor = reference("qwen3.5").processor.video_processor
    indices = processor.sample_frames(VideoMetadata(num_frames, fps=fps), fps=processor.fps)
    assert list(plan.frame_indices) == indices.tolist()
    areas = {"factor": 32, "min_pixels": 4096, "max_pixels": 25165824}
    expected = smart_resize(len(indices), size[1], size[0], **areas)
    assert {(unit.height, unit.width) for unit in plan.layout.units} == {expected}


def test_a_pair_of_qwens_frames_is_encoded_as_in_the_whole_clip(tiny, reference):
    frames = [noise((160, 96), seed) for seed in range(5)]  # of a size that is not resampled
    plan = family_of(tiny("qwen3-vl")).media.plan_video(Clip((160, 96), 5, 2))
    actual = torch.cat(encode(runner_of(tiny("qwen3-vl")), cut(plan, *frames)))
    clip = reference("qwen3-vl").processor.video_processor(
        [np.stack(frames)], do_sample_frames=False, return_tensors="pt"
    )
    expected = reference("qwen3-vl").rows(clip["pixel_values_videos"], clip["video_grid_thw"])
    assert (actual - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("family", TOWERS)
def test_half_precision(tiny, reference, family, dtype, tolerance):
    cheap = {"aria": {"max_image_size": 490}, "smolvlm": {"do_image_splitting": False}}
    image, options = photo("chelsea", (150, 100)), cheap.get(family, {})
    (actual,) = encode(runner_of(tiny(family), dtype), units_of(tiny(family), image, **options))
    expected = reference(family).embed(image, **options)
    assert actual.dtype == dtype
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", TOWERS)
def test_a_tower_never_waits_for_its_device(tiny, family):
    """The meta device holds no values, so whatever would read one back raises."""
    units = units_of(tiny(family), noise((130, 50)))
    outputs = encode(runner_of(tiny(family), device="meta"), units)
    assert [len(output) for output in outputs] == [shape.num_rows for shape, _ in units]


def test_the_tower_benchmark_runs_without_our_other_dependencies():
    absent = "pydantic blake3 num2words grpc redis prometheus_client psutil av vllm"
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent.split()}));"
    script += "runpy.run_module('benchmarks.towers', run_name='__main__')"
    options = ["--layers", "1", "--rounds", "1", "--only", "256M", "--memory-steps", "1"]
    output = subprocess.check_output([sys.executable, "-c", script, *options], text=True)
    assert "| SmolVLM2-256M |" in output


@pytest.mark.large
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("kimi-vl", {}),
        ("kimi-k2.5", {}),
        ("aria", {"max_image_size": 490}),
        ("smolvlm", {"do_image_splitting": False}),
        ("qwen3-vl", {}),
    ],
)
def test_embeddings_at_the_towers_real_size(family, options, tmp_path):
    sizes = tower_sizes(
        hidden_size=1152, intermediate_size=4304, num_attention_heads=16, num_hidden_layers=27
    )
    if family in QWEN_NAMES:
        qwen = {"depth": 27, "num_heads": 16, "deepstack_visual_indexes": [8, 16, 24]}
        sizes["vision_config"] |= qwen
    folder = write_checkpoint(family, tmp_path / "model", config=sizes)
    images = [photo("chelsea", (300, 200)), noise((100, 230))]
    assert_towers_match(folder, REFERENCES[family](folder), images, **options)
