"""The sizes and the published tensors of Aria's tower, projector and decoder."""

from collections.abc import Mapping, Sequence
from typing import Any

from chiasm.models.checkpoint.shapes import (
    Shapes,
    SiglipConfig,
    decoder_frame,
    gated_mlp,
    layer_norm,
    linear,
    llama_attention,
)
from chiasm.models.vision import Vision

TOWER = "vision_tower"
PROJECTOR = "multi_modal_projector"
LANGUAGE = "language_model."
# The names in revisions before January 2025.
RENAMED = {
    "vision_tower.vision_model.": "vision_tower.",
    ".cross_attn.ln_kv.": ".cross_attn.layer_norm_kv.",
    "projector.ln_ffn.": "projector.layer_norm.",
    "projector.ffn.": "projector.feed_forward.",
}


def vision(
    siglip: SiglipConfig,
    num_queries: int,
    output_width: int,
    mean: Sequence[float],
    std: Sequence[float],
) -> Vision[SiglipConfig]:
    tensors = siglip.shapes(TOWER) | _projector_shapes(siglip.width, num_queries, output_width)
    return Vision(
        __package__, siglip, tensors, siglip.patch_size, siglip.head_size, mean, std, _current_name
    )


def _current_name(name: str) -> str:
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


def _projector_shapes(width: int, num_queries: int, output_width: int) -> Shapes:
    attention = f"{PROJECTOR}.cross_attn"
    shapes: Shapes = {
        f"{PROJECTOR}.query": (num_queries, width),
        f"{attention}.multihead_attn.in_proj_weight": (3 * width, width),
        f"{attention}.multihead_attn.in_proj_bias": (3 * width,),
    }
    for name in "qkv":
        shapes |= linear(f"{attention}.{name}_proj", width, width)
    return (
        shapes
        | linear(f"{attention}.multihead_attn.out_proj", width, width, bias=True)
        | linear(f"{attention}.linear", width, width, bias=True)
        | layer_norm(f"{attention}.layer_norm", width)
        | layer_norm(f"{attention}.layer_norm_kv", width)
        | layer_norm(f"{PROJECTOR}.layer_norm", width)
        | linear(f"{PROJECTOR}.feed_forward.linear_in", width, output_width)
        | linear(f"{PROJECTOR}.feed_forward.linear_out", output_width, output_width)
    )


def language_shapes(text: Mapping[str, Any]) -> Shapes:
    width, inner, experts = (
        text["hidden_size"],
        text["intermediate_size"],
        text["num_local_experts"],
    )
    shapes = decoder_frame(f"{LANGUAGE}model", f"{LANGUAGE}lm_head", text)
    for index in range(text["num_hidden_layers"]):
        layer = f"{LANGUAGE}model.layers.{index}"
        shapes |= llama_attention(f"{layer}.self_attn", text)
        shapes |= linear(f"{layer}.mlp.router", width, experts)
        shapes[f"{layer}.mlp.experts.fc1.weight"] = (experts, width, 2 * inner)
        shapes[f"{layer}.mlp.experts.fc2.weight"] = (experts, inner, width)
        shapes |= gated_mlp(f"{layer}.mlp.shared_experts", width, text["shared_intermediate_size"])
    return shapes
