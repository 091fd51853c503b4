"""vLLM's tower for a checkpoint on this machine, against transformers' and against our own."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers
from PIL.Image import Image
from safetensors import safe_open
from torch import Tensor

from chiasm.encoder.generic import load_generic_tower
from chiasm.encoder.model import EncoderModel
from chiasm.encoder.settings import EncoderOptions
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.media import Clip, MediaRules
from chiasm.models.prompt.content import user_turn
from chiasm.models.prompt.splice import PromptTokens, splice
from chiasm.models.registry import known_family
from chiasm.tools.verify import drawings
from chiasm.tools.verify.machine import check_machine
from chiasm.tools.verify.reference_model import Frames, Part, ReferenceModel, Sound, kind_of
from chiasm.tools.verify.reference_tower import error_limit, relative_error
from chiasm.tools.verify.report import Failure, Report
from chiasm.wire.types import Layout, UnitShape

if TYPE_CHECKING:
    from chiasm.models.split.tower import VllmTower

QUESTION = "What's in this?\n Déjà vu,  图片 1234567 🙂"
PICTURE, SCREENSHOT = (451, 150), (1920, 1080)
TIMED_S = 2
# Our towers' pixels are Pillow's, and transformers' processors resize with torchvision.
RESIZING_ERROR = 0.05


def check_generic(report: Report, checkpoint: Checkpoint, options: EncoderOptions) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_machine(report, options.encoder_device)
    with TemporaryDirectory(prefix="chiasm-verify-") as folder:
        loaded = load_generic_tower(Path(folder), checkpoint, options)  # just as an encoder does
        profile, tower = loaded.described.family.profile, loaded.tower
        served = ServedModel.load(GatewayOptions(model=options.model), loaded.described.shared)
        how = f"with vLLM's tower on {tower.device} in {tower.dtype}" if tower else "text only"
        report.add("model", "info", f"{profile.architecture}, {how}")
        for kind, problem in profile.refused.items():
            report.add(f"split: {kind}", "skip", f"it is refused, as {problem}")

        with report.attempt("transformers"):
            trusted = any(Path(folder).glob("*.py"))
            theirs = ReferenceModel(Path(folder), takes_media=bool(tower), trusted=trusted)
            with report.attempt("prompt ids: text"):
                _check_prompt(report, served, theirs, [QUESTION], [], options)
            for kind in profile.media if tower else ():
                assert tower
                with report.attempt(f"tower: {kind}"):
                    item = _test_item(kind, profile.sample_rate)
                    _check_item(report, checkpoint, served, tower, theirs, item, options)
        if tower and "image" in profile.media:
            with report.attempt("speed"):
                _compare_speeds(report, checkpoint, served, tower, options)


def _test_item(kind: str, rate: int) -> Part:
    if kind == "video":
        return Frames([drawings.shapes((224, 128), seed) for seed in range(4)])
    if kind == "audio":
        return Sound(np.sin(np.linspace(0, 60, 2 * rate, dtype=np.float32) ** 2) / 2, rate)
    return drawings.shapes(PICTURE, 0)


def _units(rules: MediaRules, item: Part) -> tuple[Sequence[UnitShape], list[Tensor]]:
    """The item's units and their bytes, as a preprocessor makes them."""
    if isinstance(item, Sound):
        return rules.plan_audio(len(item.samples)).units, [
            torch.tensor(item.samples).view(torch.uint8)
        ]
    if isinstance(item, Frames):
        frames = item.images
        plan = rules.plan_video(Clip(frames[0].size, len(frames), item.fps))
    else:
        assert isinstance(item, Image)
        frames, plan = [item], rules.plan_image(item.size)
    return plan.layout.units, [torch.tensor(pixels).flatten() for pixels in plan.cut(iter(frames))]


def _check_prompt(
    report: Report,
    served: ServedModel,
    theirs: ReferenceModel,
    parts: Sequence[Part],
    layouts: Sequence[Layout],
    options: EncoderOptions,
) -> PromptTokens:
    turn = user_turn(
        *(part if isinstance(part, str) else {"type": kind_of(part)} for part in parts)
    )
    text = served.template.render([turn], {})
    ours = splice(text, layouts, served.tokenizer, served.family.chat)
    more = options.mm_processor_kwargs if layouts else {}
    expected = theirs.inputs(parts, **more)["input_ids"][0].tolist()
    for place, (own, other) in enumerate(zip_longest(ours.token_ids, expected)):
        if own != other:
            raise Failure(f"token {place} is {own}, where transformers has {other}")
    report.add(f"prompt ids: {kind_of(parts[0])}", "pass", f"all {len(expected)} are equal")
    return ours


def _check_item(
    report: Report,
    checkpoint: Checkpoint,
    served: ServedModel,
    tower: "VllmTower",
    theirs: ReferenceModel,
    item: Part,
    options: EncoderOptions,
) -> None:
    (shape,), data = _units(served.family.media, item)
    layout, parts = tower.layout(shape), [item, QUESTION]
    ((offset, _),) = _check_prompt(report, served, theirs, parts, [layout], options).spans
    (embedding,), runs = tower(layout.units, data), layout.units[0].splice
    assert runs
    takes_rows = [run.takes_rows for run in runs.runs for _ in range(run.num_tokens)]
    places = offset + torch.tensor(takes_rows).nonzero().flatten()

    tensors = {}
    for name in tower.tensors:
        with safe_open(checkpoint.folder / checkpoint.shard_of[name], "pt") as file:
            tensors[name] = file.get_tensor(name)
    rows = {}
    for dtype in dict.fromkeys([tower.dtype, torch.float32]):
        theirs.load(dtype, tensors)
        rows[dtype] = theirs.input_rows(parts, **options.mm_processor_kwargs)[places]
    exact = rows[torch.float32]
    rounding = relative_error([rows[tower.dtype]], [exact])
    # Any further columns go to later layers, and transformers keeps those apart.
    error = relative_error([embedding[:, : exact.shape[1]]], [exact])
    report.within(f"tower: {kind_of(item)}", "relative error", error, error_limit(rounding))


def _compare_speeds(
    report: Report,
    checkpoint: Checkpoint,
    served: ServedModel,
    tower: "VllmTower",
    options: EncoderOptions,
) -> None:
    """Times each tower from a decoded screenshot to its embedding, resizing included."""
    screenshot = drawings.shapes(SCREENSHOT)

    def by_vllm(image: Image) -> Tensor:
        (shape,), data = _units(served.family.media, image)
        return tower(measured[shape.width], data)[0].cpu()

    shapes = (
        served.family.media.plan_image(size).layout.units[0] for size in (PICTURE, SCREENSHOT)
    )
    measured = {shape.width: tower.layout(shape).units for shape in shapes}
    rate = _rate(lambda: by_vllm(screenshot))
    report.add("speed", "info", f"{rate:.3g} images of 1080p a second, one at a time", rate)
    if not (family := known_family(checkpoint)):
        return

    runner = EncoderModel.load(checkpoint, family, options).runner

    def by_ours(image: Image, rules: MediaRules) -> Tensor:
        return torch.cat(runner(*_units(rules, image))).cpu()

    picture = drawings.shapes(PICTURE, 0)
    error = relative_error([by_ours(picture, family.media)], [by_vllm(picture)])
    report.within("our tower: against vLLM's", "relative error", error, RESIZING_ERROR)
    fast = replace(family.media, resizer="fast")
    ratio = _rate(lambda: by_ours(screenshot, fast)) / rate
    report.add("our tower: speed", "info", f"{ratio:.2f} times vLLM's", ratio)


def _rate(encode: Callable[[], object]) -> float:
    if torch.cuda.is_available():
        encode()  # the first run loads kernels
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < TIMED_S:
        encode()
        count += 1
    return count / (time.perf_counter() - began)
