"""A tiny SmolVLM2 with the 2.2B model's geometry, since the small models can be had whole."""

from chiasm.models.byte_level import tokenizer_from_ranks
from chiasm.models.native.smolvlm.media import FENCE, MAX_TILES_A_SIDE
from chiasm.tools.tiny import common

TEMPLATE = """\
{{ "<|im_start|>" -}}
{% for turn in messages %}
{% set parts = [{"text": turn.content}] if turn.content is string else turn.content %}
{{ turn.role | capitalize ~ (":" if parts[0].type == "image" else ": ") -}}
{% for part in parts %}
{{ "<image>" if part.type == "image" else part.text -}}
{% endfor %}
<end_of_utterance>
{% endfor %}
{{ "Assistant:" if add_generation_prompt -}}
"""


def tiny_smolvlm() -> common.TinyModel:
    tokenizer = tokenizer_from_ranks(common.byte_ranks(), r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+")
    places = range(1, MAX_TILES_A_SIDE + 1)
    cells = [f"<row_{row}_col_{column}>" for row in places for column in places]
    tokenizer.add_special_tokens(
        [
            "<|im_start|>",
            "<|im_end|>",
            "<global-img>",
            *cells,
            FENCE,
            "<image>",
            "<end_of_utterance>",
        ]
    )
    config = {
        "architectures": ["SmolVLMForConditionalGeneration"],
        "model_type": "smolvlm",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": tokenizer.token_to_id("<|im_end|>"),
        "scale_factor": 3,
        "tie_word_embeddings": False,
        "vision_config": {"model_type": "smolvlm_vision", "image_size": 384, "patch_size": 14}
        | common.TOWER,
        "text_config": {
            "model_type": "llama",
            "vocab_size": common.padded_size(tokenizer.get_vocab_size()),
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_hidden_layers": common.NUM_LAYERS,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 8192,
            "rope_theta": 130000,
            "rms_norm_eps": 1e-5,
        },
    }
    preprocessing = {
        "image_processor_type": "SmolVLMImageProcessor",
        "processor_class": "SmolVLMProcessor",
        "do_image_splitting": True,
        "size": {"longest_edge": 1536},
        "max_image_size": {"longest_edge": 384},
        "resample": 1,
        "video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 384}},
    }
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": tokenizer.token_to_id("<end_of_utterance>")},
        "preprocessor_config.json": preprocessing | common.NORMALISATION,
        "processor_config.json": {"image_seq_len": 81, "processor_class": "SmolVLMProcessor"},
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|im_start|>",
            "eos_token": "<end_of_utterance>",
            "pad_token": "<|im_end|>",
        },
        "chat_template.json": {"chat_template": TEMPLATE},
    }
    return common.TinyModel(files, dtype="F32")
