import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from chiasm.errors import StartupError
from chiasm.models.aria.media import AriaRules
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import ChatFormat, Family, Language, Shapes, Vision
from chiasm.models.shapes import (
    SiglipConfig,
    decoder_frame,
    gated_mlp,
    layer_norm,
    linear,
    llama_attention,
)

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


def load(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    if config.get("vision_feature_layer", -1) != -1:
        raise StartupError("a vision_feature_layer other than the last is not supported")
    preprocessing = checkpoint.json("preprocessor_config.json")
    siglip = SiglipConfig.parse(config["vision_config"])
    queries = config.get("projector_patch_to_query_dict") or {1225: 128, 4900: 256}
    rules = AriaRules(
        crop_size=preprocessing.get("max_image_size", 980),
        min_side=preprocessing.get("min_image_size", 336),
        split=preprocessing.get("split_image", False),
        patch_size=siglip.patch_size,
        rows_by_crop_size={
            math.isqrt(int(patches)) * siglip.patch_size: rows for patches, rows in queries.items()
        },
    )
    text = _as_granite(config["text_config"], config.get("tie_word_embeddings", False))
    projector = _projector_shapes(siglip.width, rules.max_unit_rows, text["hidden_size"])
    return Family(
        name="aria",
        package=__package__,
        media=rules,
        chat=ChatFormat(
            placeholder="<|img|>",
            placeholder_id=config.get("image_token_index", 9),
            end_texts=("<|im_end|>",),
            control_tokens=("<fim_prefix>", "<fim_suffix>"),
        ),
        vision=Vision(
            config=siglip,
            tensors=siglip.shapes(TOWER) | projector,
            patch_size=siglip.patch_size,
            head_size=siglip.width // siglip.num_heads,
            mean=tuple(preprocessing.get("image_mean", [0.5] * 3)),
            std=tuple(preprocessing.get("image_std", [0.5] * 3)),
            current_name=_current_name,
        ),
        language=Language("GraniteMoeSharedForCausalLM", text, partial(_language_shapes, text)),
        unused_tensors=("post_layernorm.weight", "post_layernorm.bias"),
    )


def _current_name(name: str) -> str:
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


def _as_granite(text: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """vLLM has no text-only Aria, but with these settings its GraniteMoeShared is one."""
    width, heads = text["hidden_size"], text["num_attention_heads"]
    expert_width = text.get("moe_intermediate_size") or text["intermediate_size"]
    kept = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    kept_if_set = ("num_key_value_heads", "rope_theta", "rope_scaling", "rope_parameters")
    return {
        **{name: text[name] for name in (*kept, "max_position_embeddings")},
        **{name: text[name] for name in kept_if_set if text.get(name)},
        "model_type": "granitemoeshared",
        "rms_norm_eps": text.get("rms_norm_eps", 1e-6),
        "tie_word_embeddings": tied,
        "intermediate_size": expert_width,
        "shared_intermediate_size": expert_width * text.get("moe_num_shared_experts", 2),
        "num_local_experts": text.get("moe_num_experts", 8),
        "num_experts_per_tok": text.get("moe_topk", 2),
        "attention_multiplier": (width // heads) ** -0.5,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }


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


def _language_shapes(text: Mapping[str, Any]) -> Shapes:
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
