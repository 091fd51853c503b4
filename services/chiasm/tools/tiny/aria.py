"""A tiny Aria, with a Llama-style tokenizer in which the turn markers are plain text."""

import string

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from chiasm.models.checkpoint.shapes import layer_norm
from chiasm.models.native.aria.architecture import TOWER
from chiasm.tools.tiny import common

SPECIAL = ["<unk>", "<s>", "</s>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"]
SPECIAL += ["<unused_7>", "<unused_8>", "<|img|>"]

TEMPLATE = """\
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% for part in ([{"text": turn.content}] if turn.content is string else turn.content) %}
{{ "<fim_prefix><|img|><fim_suffix>" if part.type == "image" else part.text -}}
{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


def tiny_aria() -> common.TinyModel:
    tokenizer = _tokenizer()
    config = {
        "architectures": ["AriaForConditionalGeneration"],
        "model_type": "aria",
        "image_token_index": SPECIAL.index("<|img|>"),
        "projector_patch_to_query_dict": {"1225": 128, "4900": 256},
        "tie_word_embeddings": False,
        "vision_config": {"model_type": "idefics3_vision", "image_size": 980, "patch_size": 14}
        | common.TOWER,
        "text_config": {
            "model_type": "aria_text",
            "vocab_size": common.padded_size(tokenizer.get_vocab_size()),
            "hidden_size": 256,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_hidden_layers": common.NUM_LAYERS,
            "intermediate_size": 64,
            "moe_num_experts": 8,
            "moe_topk": 2,
            "moe_num_shared_experts": 2,
            "max_position_embeddings": 65536,
            "rope_theta": 5e6,
            "rms_norm_eps": 1e-5,
        },
    }
    files = {
        "config.json": config,
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2},
        "preprocessor_config.json": {"max_image_size": 980, "min_image_size": 336}
        | {"image_processor_type": "AriaImageProcessor", "processor_class": "AriaProcessor"}
        | common.NORMALISATION,
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": "<unk>",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "extra_special_tokens": {"image_token": "<|img|>"},
        },
        "chat_template.json": {"chat_template": TEMPLATE},
    }
    return common.TinyModel(
        files,
        shard=lambda name: 2 if "language_model" in name and "gate_proj" not in name else 1,
        unused=layer_norm(f"{TOWER}.post_layernorm", common.TOWER_WIDTH),
    )


def _tokenizer() -> Tokenizer:
    characters = ["▁", *string.ascii_letters, *string.digits, *string.punctuation]
    words = [w.decode().replace(" ", "▁") for w in common.word_prefixes() if w.isascii()]
    words = [word for word in words if "\n" not in word]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *characters, *words]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [(word[:-1], word[-1]) for word in words]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in SPECIAL])
    return tokenizer
