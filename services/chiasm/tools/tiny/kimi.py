"""Tiny Kimi checkpoints. The special tokens keep their published order after a small vocabulary."""

import base64
from typing import Any

from chiasm.models.native.kimi.family import VIDEO_MARKER
from chiasm.models.native.kimi.tokenizer import NUM_SPECIAL_IDS, VOCABULARY_FILE
from chiasm.tools.tiny import common

RANKS = common.byte_ranks()
FIRST_SPECIAL = len(RANKS)
SPECIAL = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|im_end|>",
    3: "<|im_user|>",
    4: "<|im_assistant|>",
    10: "<|im_system|>",
    17: "<|im_middle|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
}
K25_SURVIVING_DECODING = {
    11: "<|tool_calls_section_begin|>",
    12: "<|tool_calls_section_end|>",
    13: "<|tool_call_begin|>",
    14: "<|tool_call_argument_begin|>",
    15: "<|tool_call_end|>",
    22: "<think>",
    23: "</think>",
}

VL_TEMPLATE = """\
{% set openers = {
    "system": "<|im_system|>", "user": "<|im_user|>", "assistant": "<|im_assistant|>"
} %}
{% if messages[0].role != "system" %}
{{ "<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>" -}}
{% endif %}
{% for turn in messages %}
{{ openers[turn.role] ~ turn.role ~ "<|im_middle|>" -}}
{% for part in ([{"text": turn.content}] if turn.content is string else turn.content) %}
{% if part.type == "image" %}
{{ "<|media_start|>image<|media_content|><|media_pad|><|media_end|>" -}}
{% else %}
{{ part.text -}}
{% endif %}
{% endfor %}
{{ "<|im_end|>" -}}
{% endfor %}
{{ "<|im_assistant|>assistant<|im_middle|>" if add_generation_prompt -}}
"""

K25_TEMPLATE = """\
{% set openers = {"user": "<|im_user|>", "assistant": "<|im_assistant|>"} %}
{% set thinks = thinking is not false %}
{% set last = namespace(answer=-1) %}
{% for turn in messages %}
{% if turn.role == "assistant" and not turn.tool_calls %}
{% set last.answer = loop.index0 %}
{% endif %}
{% endfor %}
{% if tools %}
{{ "<|im_system|>tool_declare<|im_middle|>" -}}
{{ (tools_ts_str or tools | tojson(separators=(",", ":"))) ~ "<|im_end|>" -}}
{% endif %}
{% for turn in messages %}
{{ openers.get(turn.role, "<|im_system|>") ~ (turn.name or turn.role) ~ "<|im_middle|>" -}}
{% if turn.role == "assistant" %}
{{ "<think>" ~ (turn.reasoning_content if thinks and loop.index0 > last.answer) ~ "</think>" -}}
{% elif turn.role == "tool" %}
## Return of {{ turn.tool_call_id }}
{% endif %}
{% for part in ([{"text": turn.content}] if turn.content is string else turn.content or []) %}
{% if part.type == "image" %}
<|media_begin|>image<|media_content|><|media_pad|><|media_end|>
{% elif part.type == "video" %}
<|kimi_k25_video_placeholder|>
{% else %}
{{ part.text -}}
{% endif %}
{% endfor %}
{% for call in turn.tool_calls or [] %}
{{ "<|tool_calls_section_begin|>" if loop.first -}}
{{ "<|tool_call_begin|>" ~ call.id ~ "<|tool_call_argument_begin|>" -}}
{{ call.function.arguments ~ "<|tool_call_end|>" -}}
{{ "<|tool_calls_section_end|>" if loop.last -}}
{% endfor %}
{{ "<|im_end|>" -}}
{% endfor %}
{% if add_generation_prompt %}
{{ "<|im_assistant|>assistant<|im_middle|>" ~ ("<think>" if thinks else "<think></think>") -}}
{% endif %}
"""

TOWER_GEOMETRY = {
    "patch_size": 14,
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "merge_kernel_size": [2, 2],
}
TEXT = {
    "vocab_size": FIRST_SPECIAL + NUM_SPECIAL_IDS,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": common.NUM_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    # The real sizes, the only ones that vLLM's latent attention takes on a CPU.
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "bos_token_id": FIRST_SPECIAL,
    "eos_token_id": FIRST_SPECIAL + 1,
}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "type": "int",
                "num_bits": 4,
                "symmetric": True,
                "strategy": "group",
                "group_size": 32,
            },
        }
    },
}


def tiny_vl() -> common.TinyModel:
    config = {
        "architectures": ["KimiVLForConditionalGeneration"],
        "model_type": "kimi_vl",
        "vision_config": {"model_type": "moonvit"} | common.TOWER | TOWER_GEOMETRY,
        "text_config": TEXT
        | {
            "q_lora_rank": None,
            "n_shared_experts": 2,
            "routed_scaling_factor": 2.446,
            "max_position_embeddings": 131072,
            "rope_theta": 800000.0,
            "rope_scaling": None,
        },
    }
    tokenizer = _tokenizer_config({18: "<|media_start|>", 254: "[PAD]", 255: "[UNK]"}, {})
    preprocessing = {"in_token_limit": 4096, "patch_size": 14, "pad_input": True}
    return _model(
        config,
        {
            "tokenizer_config.json": tokenizer | {"chat_template": VL_TEMPLATE},
            "preprocessor_config.json": preprocessing | common.NORMALISATION,
        },
    )


def tiny_k25(*, int4: bool = False) -> common.TinyModel:
    yarn = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096}
    text = TEXT | {
        "model_type": "kimi_k2",
        "q_lora_rank": 96,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.827,
        "max_position_embeddings": 262144,
        "rope_theta": 50000.0,
        "rope_scaling": yarn
        | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    }
    published = {f"vt_{name}": size for name, size in common.TOWER.items()} | TOWER_GEOMETRY
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "video_placeholder": VIDEO_MARKER,
        "text_config": text | ({"quantization_config": INT4} if int4 else {}),
        # transformers ignores the published spellings, so these sizes are also given in its own.
        "vision_config": published | {"init_pos_emb_time": 4} | common.TOWER,
        "image_token_id": FIRST_SPECIAL + 21,
        "projection_hidden_size": common.TOWER_WIDTH,
    }
    special = {18: "<|media_begin|>", 254: "[UNK]", 255: "[PAD]"}
    preprocessing = {
        "in_patch_limit": 16384,
        "patch_limit_on_one_side": 512,
        "in_patch_limit_each_frame": 4096,
        "patch_size": 14,
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "sample_fps": 2.0,
    }
    return _model(
        config,
        {
            "tokenizer_config.json": _tokenizer_config(special, K25_SURVIVING_DECODING),
            "chat_template.jinja": K25_TEMPLATE,
            "preprocessor_config.json": {"media_proc_cfg": preprocessing | common.NORMALISATION},
        },
    )


def tiny_k25_int4() -> common.TinyModel:
    return tiny_k25(int4=True)


def _model(config: dict[str, Any], files: dict[str, object]) -> common.TinyModel:
    shared = {"media_placeholder_token_id": FIRST_SPECIAL + 21, "tie_word_embeddings": False}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in RANKS.items())
    return common.TinyModel(
        files | {"config.json": config | shared, VOCABULARY_FILE: "".join(lines)},
        shard=lambda name: 1 if "language_model" in name else 2 if "projector" in name else 3,
    )


def _tokenizer_config(special: dict[int, str], surviving: dict[int, str]) -> dict[str, object]:
    named = sorted((SPECIAL | special | surviving).items())
    return {
        "added_tokens_decoder": {
            str(FIRST_SPECIAL + offset): {"content": content, "special": offset not in surviving}
            for offset, content in named
        },
        "tokenizer_class": "TikTokenTokenizer",
        **{f"{name.lower()}_token": f"[{name}]" for name in ("BOS", "EOS", "PAD", "UNK")},
    }
