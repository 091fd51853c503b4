"""Compares the tensors that a checkpoint stores with those that its configuration calls for."""

import math
from collections.abc import Iterator, Mapping

from chiasm.models.checkpoint.files import FLOAT_DTYPES, TensorHeader
from chiasm.models.checkpoint.shapes import Shapes
from chiasm.models.family import NativeFamily

# What quantisation stores beside a layer's weight. Kimi's int4 and FP8's fused experts join these
# to the weight's name with an underscore.
SCALES = ("weight_scale", "weight_scale_inv", "scales", "scale_inv", "scale")
OTHER_COMPANIONS = (
    *("weight_scale_2", "weight_global_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("input_scale", "input_global_scale", "input_zero_point", "pre_quant_scale"),
    *("qzeros", "g_idx", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
)
PACKED_WEIGHTS = ("weight_packed", "qweight")
PACKING_FACTORS = (1, 2, 4, 8, 16)  # values in a stored number


def tensor_problems(
    family: NativeFamily, headers: Mapping[str, TensorHeader], *, quantized: bool
) -> list[str]:
    """Each mismatch, as a line of text. `headers` are keyed by current tensor names. If a family
    has several layouts, the one with the fewest problems is reported."""
    layouts = [family.language.tensors, *family.language.other_layouts]
    return min(
        (list(_problems(family, layout(), headers, quantized)) for layout in layouts), key=len
    )


def _problems(
    family: NativeFamily, language: Shapes, headers: Mapping[str, TensorHeader], quantized: bool
) -> Iterator[str]:
    unexplained = dict(headers)
    for name, shape in (family.vision.tensors | language).items():
        layer = name.removesuffix(".weight")
        forms = [name, *(f"{layer}.{packed}" for packed in PACKED_WEIGHTS)]
        stored = next((form for form in forms if form in headers), None)
        if stored is None:
            yield f"missing: {name}"
            continue
        header = unexplained.pop(stored)
        # Only plain weights may be quantised. Any other tensor is expected exactly as listed.
        is_weight = name.endswith(("weight", "_proj"))
        if is_weight and header.dtype not in FLOAT_DTYPES:
            if name in family.vision.tensors:
                yield f"quantised in the tower, which is not supported: {stored}"
            elif not quantized:
                yield f"quantised, but config.json has no quantization_config: {stored}"
            elif not any(f"{layer}{joint}{scale}" in headers for joint in "._" for scale in SCALES):
                yield f"missing: the scales of {stored}"
            elif not _could_be_packed(header.shape, shape):
                yield f"misshapen: {stored} is {list(header.shape)}, not {list(shape)} packed"
        elif header.shape != shape:
            yield f"misshapen: {stored} is {list(header.shape)}, not {list(shape)}"
    tied_head = family.language.config.get("tie_word_embeddings")
    for name in unexplained:
        # Rotary frequencies are buffers that some checkpoints store and every loader recomputes.
        unused = name.endswith(("inv_freq", *family.unused_tensors))
        unused |= name.startswith(family.unused_prefixes)
        unused |= bool(tied_head) and name.endswith("lm_head.weight")
        if not unused and not (quantized and name.endswith((*SCALES, *OTHER_COMPANIONS))):
            yield f"unexpected: {name}"


def _could_be_packed(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `stored` is `shape` packed along either side. AWQ and GPTQ also transpose it."""
    *batch, outputs, inputs = shape
    return any(
        stored in ((*batch, a, math.ceil(b / factor)), (*batch, math.ceil(a / factor), b))
        for a, b in ((outputs, inputs), (inputs, outputs))
        for factor in PACKING_FACTORS
    )
