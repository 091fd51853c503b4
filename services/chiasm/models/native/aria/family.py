import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.checkpoint.quantization import quantization_of
from chiasm.models.checkpoint.shapes import SiglipConfig
from chiasm.models.family import LLAVA_PREFIXES, ChatFormat, Language, NativeFamily
from chiasm.models.native.aria.architecture import language_shapes, vision
from chiasm.models.native.aria.media import AriaRules
from chiasm.runtime.errors import StartupError


def load_aria(checkpoint: Checkpoint) -> NativeFamily:
    config = checkpoint.config
    if config.get("vision_feature_layer", -1) != -1:
        raise StartupError("a vision_feature_layer other than the last is not supported")
    if quantization_of(checkpoint):
        raise StartupError(
            f"{checkpoint.name} has a quantization_config, which is not supported for Aria"
        )
    preprocessing = checkpoint.image_settings()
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
    mean, std = (preprocessing.get(name, [0.5] * 3) for name in ("image_mean", "image_std"))
    return NativeFamily(
        name="aria",
        media=rules,
        chat=ChatFormat(
            placeholder="<|img|>",
            placeholder_id=config.get("image_token_index", 9),
            end_texts=("<|im_end|>",),
            text_markers=("<|im_start|>", "<|im_end|>"),
            control_tokens=("<fim_prefix>", "<fim_suffix>"),
        ),
        vision=vision(siglip, rules.max_unit_rows, text["hidden_size"], mean, std),
        language=Language(
            "ChiasmAria",
            text,
            partial(language_shapes, text),
            prefixes=LLAVA_PREFIXES,
            unadaptable=(".mlp.",),  # the engine has these under Granite's names
            engine_config=text | {"image_token_index": config.get("image_token_index", 9)},
            converter=f"{__package__}.language",
        ),
        unused_tensors=("post_layernorm.weight", "post_layernorm.bias"),
    )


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
