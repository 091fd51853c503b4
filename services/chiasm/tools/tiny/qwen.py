"""Tiny Qwen checkpoints, with the real head sizes, rotary sections and preprocessing."""

from functools import partial
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from chiasm.models.byte_level import tokenizer_from_ranks
from chiasm.models.native.qwen.architecture import draft_shapes
from chiasm.models.native.qwen.family import MARKERS
from chiasm.models.native.qwen.media import IMAGE_AREAS, VIDEO_AREAS
from chiasm.tools.tiny import common
from chiasm.tools.tiny.qwen_templates import HYBRID_TEMPLATE, VL_TEMPLATE

SPECIAL = [
    "endoftext",
    "im_start",
    "im_end",
    "vision_start",
    "vision_end",
    "image_pad",
    "video_pad",
]
NUM_LAYERS = 4  # three take deepstack levels, or have linear attention
TEXT = {
    "hidden_size": 128,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262144,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
}
MROPE = {"rope_type": "default", "mrope_interleaved": True}
VL_TEXT = {
    "head_dim": 128,
    "intermediate_size": 256,
    "rope_theta": 5000000,
    "rope_scaling": MROPE | {"mrope_section": [24, 20, 20]},
}
HYBRID_TEXT = {
    "head_dim": 256,
    "attn_output_gate": True,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": MROPE
    | {"mrope_section": [11, 11, 10], "rope_theta": 10000000, "partial_rotary_factor": 0.25},
}
# Narrower than the model, so that an expert's tensors show which way round they are.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
PREPROCESSING = common.NORMALISATION | {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "processor_class": "Qwen3VLProcessor",
}


def _tiny(architecture: str, model_type: str, sizes: dict[str, Any]) -> common.TinyModel:
    hybrid = "layer_types" in sizes
    tokenizer = _tokenizer(letters=r"\p{L}\p{M}" if hybrid else r"\p{L}")
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in SPECIAL}
    text = TEXT | sizes | {"model_type": f"{model_type}_text"}
    text["vocab_size"] = common.padded_size(tokenizer.get_vocab_size())
    config = {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "image_token_id": ids["image_pad"],
        "video_token_id": ids["video_pad"],
        "vision_start_token_id": ids["vision_start"],
        "vision_end_token_id": ids["vision_end"],
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": {
            "depth": NUM_LAYERS,
            "deepstack_visual_indexes": [] if hybrid else [0, 1, 2],
            "hidden_size": common.TOWER_WIDTH,
            "intermediate_size": common.TOWER["intermediate_size"],
            "num_heads": common.TOWER["num_attention_heads"],
            "num_position_embeddings": 2304,
            "out_hidden_size": TEXT["hidden_size"],
            "patch_size": 16,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        },
    }
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [ids["im_end"], ids["endoftext"]]},
        "preprocessor_config.json": PREPROCESSING
        | {"size": IMAGE_AREAS, "image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": PREPROCESSING
        | {"size": VIDEO_AREAS, "video_processor_type": "Qwen3VLVideoProcessor"},
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
        },
        "chat_template.jinja": HYBRID_TEMPLATE if hybrid else VL_TEMPLATE,
    }
    return common.TinyModel(files, unused=draft_shapes(text) if hybrid else {})


def _tokenizer(letters: str) -> Tokenizer:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tokenizer = tokenizer_from_ranks(common.byte_ranks(), pattern)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    markers = (f"<{slash}{name}>" for name in MARKERS for slash in ("", "/"))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return tokenizer


tiny_vl = partial(_tiny, "Qwen3VL", "qwen3_vl", VL_TEXT)
tiny_vl_moe = partial(
    _tiny, "Qwen3VLMoe", "qwen3_vl_moe", VL_TEXT | EXPERTS | {"norm_topk_prob": True}
)
tiny_hybrid = partial(_tiny, "Qwen3_5", "qwen3_5", HYBRID_TEXT | {"intermediate_size": 256})
tiny_hybrid_moe = partial(
    _tiny,
    "Qwen3_5Moe",
    "qwen3_5_moe",
    HYBRID_TEXT | EXPERTS | {"shared_expert_intermediate_size": 96},
)
