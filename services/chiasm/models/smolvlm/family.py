from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from chiasm.errors import StartupError
from chiasm.models import shapes
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import ChatFormat, Family, Language, Shapes, Vision
from chiasm.models.smolvlm.media import SmolVlmRules

TOWER = "model.vision_model"
PROJECTOR = "model.connector.modality_projection.proj"
TEXT_MODEL = "model.text_model"

# Checkpoints leave out the sizes that equal transformers' defaults.
LLAMA_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}


@dataclass(frozen=True)
class TowerConfig:
    siglip: shapes.SiglipConfig
    merge_side: int  # a square of this many patches a side becomes one row


def load(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    preprocessing = checkpoint.json("preprocessor_config.json")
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
    return Family(
        name="smolvlm",
        package=__package__,
        media=rules,
        chat=ChatFormat("<image>", config["image_token_id"], end_tokens=("<end_of_utterance>",)),
        vision=Vision(
            config=tower,
            tensors=siglip.shapes(TOWER)
            | shapes.layer_norm(f"{TOWER}.post_layernorm", siglip.width)
            | shapes.linear(PROJECTOR, siglip.width * tower.merge_side**2, text["hidden_size"]),
            patch_size=siglip.patch_size,
            head_size=siglip.width // siglip.num_heads,
            mean=tuple(preprocessing["image_mean"]),
            std=tuple(preprocessing["image_std"]),
        ),
        language=Language("LlamaForCausalLM", text, partial(_language_shapes, text)),
    )


def _language_shapes(text: Mapping[str, Any]) -> Shapes:
    tensors = shapes.decoder_frame(TEXT_MODEL, "lm_head", text)
    for index in range(text["num_hidden_layers"]):
        layer = f"{TEXT_MODEL}.layers.{index}"
        tensors |= shapes.llama_attention(f"{layer}.self_attn", text)
        tensors |= shapes.gated_mlp(f"{layer}.mlp", text["hidden_size"], text["intermediate_size"])
    return tensors
