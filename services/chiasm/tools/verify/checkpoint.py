"""A checkpoint on this machine: our pixels, prompts and tower, against transformers'.

Errors are measured against transformers in float32, or in float64 for a tower in float32. Kimi's
remote code is never run: its prompt's reference is transformers' template renderer and tiktoken.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from chiasm.encoder.main import CPU_BATCH_PATCHES, GPU_BATCH_PATCHES
from chiasm.encoder.model import EncoderModel, Unit, device_and_dtype
from chiasm.encoder.settings import EncoderOptions
from chiasm.gateway.api.openai.chat import ChatRequest
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.prompt.tokens import tokenize
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import NativeFamily
from chiasm.models.identity import vision_headers
from chiasm.models.media import MediaRules
from chiasm.models.native.layers.runner import TowerRunner
from chiasm.models.native.layers.trials import TOLERANCES, Trial
from chiasm.models.registry import load_native
from chiasm.runtime.errors import RequestError
from chiasm.tools.verify import drawings
from chiasm.tools.verify.machine import check_machine
from chiasm.tools.verify.reference_inputs import KimiInputs, ProcessorInputs, load_reference_inputs
from chiasm.tools.verify.reference_tower import (
    error_limit,
    exact_dtype,
    reference_embeddings,
    relative_error,
)
from chiasm.tools.verify.report import Failure, Report

SIZES = [(451, 300), (230, 610)]  # one wide and one tall, and neither of whole patches
SCREENSHOT = (1920, 1080)
QUESTION = "What's in these 2 pictures?\n Déjà vu,  图片 1234567 🙂"
STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TIMED_S = 2
FAST_RESIZER_LEVELS = 0.05  # its largest mean difference from Pillow, in levels of 255

Inputs = ProcessorInputs | KimiInputs


def check_checkpoint(report: Report, checkpoint: Checkpoint, options: EncoderOptions) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, dtype = device_and_dtype(options)
    check_machine(report, options.encoder_device)
    family, images = (
        load_native(checkpoint),
        [drawings.shapes(s, seed) for seed, s in enumerate(SIZES)],
    )
    served = ServedModel.load(GatewayOptions(model=options.model), checkpoint)
    model = EncoderModel.load(checkpoint, family, options)  # just as an encoder does
    report.add("model", "info", f"{family.name}, on {device} in {model.dtype}")
    _report_kernels(report, model, dtype, options.attention_kernel)
    with report.attempt("transformers' processor"):
        theirs = load_reference_inputs(checkpoint)
        with report.attempt("prompt ids"):
            _check_prompt(report, served, theirs, images)
        with report.attempt("pixels"):
            _check_pixels(report, family, model, theirs, [*images, drawings.shapes(SCREENSHOT)])
        with report.attempt("fast resizer"):
            _check_fast_resizer(report, family.media, [*images, drawings.shapes(SCREENSHOT)])
        with report.attempt("tower"):
            _check_tower(report, checkpoint, family, model, theirs, images)
    with report.attempt("speed"):
        _measure_speed(report, family, model, options)


def _report_kernels(report: Report, model: EncoderModel, dtype: torch.dtype, wanted: str) -> None:
    def add(name: str, trial: Trial, *, optional: bool, note: str = "") -> None:
        if trial.error is None:
            report.add(name, "skip" if optional else "fail", trial.problem)
        else:
            timing = [f"{1000 * trial.seconds:.1f} ms a batch"] if trial.seconds else []
            more = ", ".join(filter(None, [*timing, note]))
            report.within(name, "error", trial.error, TOLERANCES[dtype], more)

    assert model.kernels
    for name, trial in model.kernels.attention_trials.items():
        note = "in use" if name == model.kernels.attention else ""
        add(f"attention: {name}", trial, optional=name != wanted, note=note)
    for name, trial in model.kernels.step_trials.items():
        add(f"fused: {name}", trial, optional=True)


def _check_prompt(
    report: Report, served: ServedModel, theirs: Inputs, images: Sequence[Image]
) -> None:
    def messages(image: dict[str, object]) -> list[dict[str, object]]:
        return [
            {"role": "user", "content": [image, {"type": "text", "text": QUESTION}]},
            {"role": "assistant", "content": [{"type": "text", "text": "I see only one."}]},
            {"role": "user", "content": [{"type": "text", "text": "Here:"}, image]},
        ]

    body = {"messages": messages({"type": "image_url", "image_url": {"url": "data:,"}})}
    prompt = ChatRequest.parse(body).conversation(served).prompt(served)
    layouts = [served.family.media.plan_image(image.size).layout for image in images]
    ours = tokenize(prompt, layouts, served.tokenizer, served.family.chat, 2**31).token_ids
    expected = theirs.token_ids(messages({"type": "image"}), images)
    for place, (own, other) in enumerate(zip_longest(ours, expected)):
        if own != other:
            raise Failure(f"token {place} is {own}, where transformers has {other}")
    report.add("prompt ids", "pass", f"all {len(ours)} are equal")


def _check_pixels(
    report: Report,
    family: NativeFamily,
    model: EncoderModel,
    theirs: Inputs,
    images: Sequence[Image],
) -> None:
    assert isinstance(model.runner, TowerRunner)
    errors = []
    for image in images:
        units = _cut(family.media, image)
        ours = model.runner.patches([u.shape for u in units], list(map(_pixels, units))).cpu()
        expected = theirs.patches(image, family.vision.patch_size).to(ours.dtype)
        if ours.shape != expected.shape:
            raise Failure(f"{image.size} gives {len(ours)} patches, not {len(expected)}")
        errors.append((ours.float() - expected.float()).abs().mean())
    levels = float(torch.stack(errors).max()) * 255 * max(theirs.images.image_std)
    report.within("pixels", "mean error in levels of 255", levels, theirs.max_level_error)


def _check_fast_resizer(report: Report, rules: MediaRules, images: Sequence[Image]) -> None:
    """Compares the fast resizer, whose SIMD code depends on the CPU, with Pillow."""
    errors = []
    for image in images:
        exact, fast = (
            torch.cat([_pixels(unit) for unit in _cut(replace(rules, resizer=name), image)])
            for name in ("pillow", "fast")
        )
        errors.append(float((fast.float() - exact.float()).abs().mean()))
    report.within("fast resizer", "mean error in levels of 255", max(errors), FAST_RESIZER_LEVELS)


def _check_tower(
    report: Report,
    checkpoint: Checkpoint,
    family: NativeFamily,
    model: EncoderModel,
    theirs: Inputs,
    images: Sequence[Image],
) -> None:
    """Compares our tower, given the pictures in one batch, with transformers' on each alone."""
    rules, dtype = family.media if model.on_gpu else family.media.cheapest(), model.runner.dtype
    units = [_cut(rules, image)[-1] for image in images]
    ours = _encode(model, units)
    # Read apart from the encoder's reader, so that a fault there shows.
    tensors = {
        name: torch.frombuffer(
            bytearray(checkpoint.tensor_bytes(header)), dtype=STORED_DTYPES[header.dtype]
        ).view(header.shape)
        for name, (_, header) in vision_headers(checkpoint, family).items()
    }
    given = [(unit.shape, _pixels(unit)) for unit in units]
    scale = (theirs.images.image_mean, theirs.images.image_std)
    exact, rounded = (
        reference_embeddings(checkpoint.config, tensors, given, scale, model.runner.device, kind)
        for kind in (exact_dtype(dtype), dtype)
    )
    rounding = relative_error(rounded, exact)
    limit = error_limit(rounding)
    note = f"transformers' own in {model.dtype} is {rounding:.2g}"
    report.within("tower", "relative error", relative_error(ours, exact), limit, note)


def _measure_speed(
    report: Report, family: NativeFamily, model: EncoderModel, options: EncoderOptions
) -> None:
    """Times full batches of a screenshot's units, with their copies to and from the device."""
    whole = _cut(family.media, drawings.shapes(SCREENSHOT))
    patch = family.vision.patch_size
    room = options.max_batch_patches or (GPU_BATCH_PATCHES if model.on_gpu else CPU_BATCH_PATCHES)
    batch = (whole * room)[: max(1, room // whole[0].shape.num_patches(patch))]
    if model.on_gpu:
        torch.cuda.reset_peak_memory_stats()
        _encode(model, batch)
    began, num_units = time.perf_counter(), 0
    while time.perf_counter() - began < TIMED_S:
        num_units += len(_encode(model, batch))
    rate = num_units / len(whole) / (time.perf_counter() - began)
    detail = f"{rate:.3g} images of 1080p a second, {len(batch)} of their units at a time"
    if model.on_gpu:
        detail += f"; {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB at most"
    report.add("speed", "info", detail, rate)


def _cut(rules: MediaRules, image: Image) -> list[Unit]:
    plan = rules.plan_image(image.size)
    pieces = zip(plan.layout.units, plan.cut(iter([image])), strict=True)
    return [Unit(shape, memoryview(bytearray(pixels.tobytes()))) for shape, pixels in pieces]


def _pixels(unit: Unit) -> Tensor:
    return torch.frombuffer(unit.pixels, dtype=torch.uint8)


def _encode(model: EncoderModel, units: Sequence[Unit]) -> list[Tensor]:
    embeddings = []
    for result in model.start(units)():
        if isinstance(result, RequestError):
            raise Failure(result.message)
        flat = torch.frombuffer(result.data, dtype=model.runner.dtype)
        embeddings.append(flat.view(result.spec.num_rows, result.spec.width))
    return embeddings
