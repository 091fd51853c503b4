from functools import partial

from chiasm.models.checkpoint import shapes
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import ChatFormat, Language, NativeFamily
from chiasm.models.native.smolvlm.architecture import TEXT_MODEL, TowerConfig, language_shapes
from chiasm.models.native.smolvlm.media import SmolVlmRules
from chiasm.runtime.errors import StartupError

# Checkpoints leave out the sizes that equal transformers' defaults.
LLAMA_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}


def load_smolvlm(checkpoint: Checkpoint) -> NativeFamily:
    config = checkpoint.config
    preprocessing = checkpoint.image_settings()
    siglip = shapes.SiglipConfig.parse(config["vision_config"])
    tower = TowerConfig(siglip, config.get("scale_factor", 2))
    rules = SmolVlmRules.parse(preprocessing, (siglip.side // tower.merge_side) ** 2)
    if rules.tile_size != siglip.image_size:
        raise StartupError(
            f"{checkpoint.name} cuts tiles of {rules.tile_size} pixels, "
            f"but its tower takes {siglip.image_size}"
        )
    text = LLAMA_DEFAULTS | config["text_config"]
    text |= {"model_type": "llama", "tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return NativeFamily(
        name="smolvlm",
        media=rules,
        chat=ChatFormat("<image>", config["image_token_id"], end_tokens=("<end_of_utterance>",)),
        vision=tower.vision(
            text["hidden_size"], preprocessing["image_mean"], preprocessing["image_std"]
        ),
        language=Language(
            "Idefics3ForConditionalGeneration"
            if config["model_type"] == "idefics3"
            else "SmolVLMForConditionalGeneration",
            text,
            partial(language_shapes, text),
            prefixes={f"{TEXT_MODEL}.": "model.", "lm_head.": "lm_head."},
            engine_config=config | {"text_config": text},  # where vLLM looks for a tied head
        ),
    )
