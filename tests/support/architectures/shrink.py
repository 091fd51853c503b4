"""Shrinks a configuration of transformers' by rule. Every width becomes one number, so that the
parts still fit together. Sizes of images, patches and windows stay."""

import re

WIDTH, HEADS, VOCABULARY = 128, 2, 640
HEAD_SIZE = WIDTH // HEADS
LAYERS = re.compile(r"(num_(hidden_|encoder_|decoder_)?layers|depth|(en|de)coder_layers|n_layers?)")
# For each pattern of names, the value that replaces a larger one. The first match counts.
LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"linear_(key|value)_head_dim|(qk|v)_\w*head_dim|\w+_lora_rank": None,
    r"(\w+_)?head_dim|query_pre_attn_scalar": HEAD_SIZE,
    r"hidden_size_per_layer_input|laurel_rank": 16,
    r"\w*(intermediate_size(_mlp)?|ffn_dim|ff_dim|mlp_dim|ffn_hidden_size)": 2 * WIDTH,
    r"\w*(hidden_size|hidden_dim|embed_dim|d_model|output_dim|projection_dim|proj_dims?)": WIDTH,
    r"\w*(key_value_heads|kv_heads)": HEADS,
    r"\w*heads": HEADS,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_nextn_predict_layers|num_kv_shared_layers": 0,
}
DERIVED = ("per_layer_config", "moe_layers")  # transformers works these out again
LAYER_INDICES = re.compile(r"\w*(indexes|_layer|_layers|layer_id|layer_map)")


def shrunk(config):
    """Takes and returns a dictionary."""
    config = {
        name: shrunk(value) if isinstance(value, dict) and "model_type" in value else value
        for name, value in config.items()
        if name not in DERIVED
    }
    depth = next((v for k, v in config.items() if LAYERS.fullmatch(k) and type(v) is int), 0)
    patterns = [v for v in config.values() if _is_per_layer(v, depth)]
    num_layers = min(depth, 4 if patterns or "deepstack_visual_indexes" in config else 2)
    for name, value in config.items():
        if LAYERS.fullmatch(name) and type(value) is int:
            config[name] = min(value, num_layers)
        elif _is_per_layer(value, depth):
            rarest = min(value, key=value.count)
            config[name] = ([max(value, key=value.count), rarest] * 2)[:num_layers]
        elif LAYER_INDICES.fullmatch(name) and _are_numbers(value):
            config[name] = [n if n < 0 else i for i, n in enumerate(value)][
                : max(1, num_layers - 1)
            ]
        if name == "initializer_range":
            config[name] = 0.08  # sharp enough that an answer depends on positions
        config[name] = _limited(name, config[name])
    if "max_position_embeddings" in config and "vocab_size" in config:
        config["max_position_embeddings"] = 16384
    return config


def with_sections(config, interleaved):
    """Gives a language model's M-RoPE the sections that fit its heads."""
    rope = config["rope_parameters"] = dict(config.get("rope_parameters") or {})
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1)
    pairs = int(HEAD_SIZE * share) // 2
    rope["mrope_section"] = [pairs // 4, pairs * 3 // 8, pairs * 3 // 8]
    if interleaved:
        third = pairs // 3
        rope |= {"mrope_section": [pairs - 2 * third, third, third], "mrope_interleaved": True}


def _limited(name, value):
    limit = next((v for pattern, v in LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit is None or not (type(value) is int or _are_numbers(value)):
        return value
    return min(value, limit) if type(value) is int else [min(item, limit) for item in value]


def _is_per_layer(value, depth):
    return isinstance(value, list) and len(value) == depth > 4


def _are_numbers(value):
    return isinstance(value, list | tuple) and value and all(type(item) is int for item in value)
