"""The sizes and the published tensors of SmolVLM's tower, projector and decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from chiasm.models.checkpoint import shapes
from chiasm.models.checkpoint.shapes import Shapes
from chiasm.models.vision import Vision

TOWER = "model.vision_model"
PROJECTOR = "model.connector.modality_projection.proj"
TEXT_MODEL = "model.text_model"


@dataclass(frozen=True)
class TowerConfig:
    siglip: shapes.SiglipConfig
    merge_side: int  # a square of this many patches a side becomes one row

    def vision(
        self, output_width: int, mean: Sequence[float], std: Sequence[float]
    ) -> Vision["TowerConfig"]:
        siglip = self.siglip
        tensors = siglip.shapes(TOWER) | shapes.layer_norm(f"{TOWER}.post_layernorm", siglip.width)
        tensors |= shapes.linear(PROJECTOR, siglip.width * self.merge_side**2, output_width)
        return Vision(__package__, self, tensors, siglip.patch_size, siglip.head_size, mean, std)


def language_shapes(text: Mapping[str, Any]) -> Shapes:
    tensors = shapes.decoder_frame(TEXT_MODEL, "lm_head", text)
    for index in range(text["num_hidden_layers"]):
        layer = f"{TEXT_MODEL}.layers.{index}"
        tensors |= shapes.llama_attention(f"{layer}.self_attn", text)
        tensors |= shapes.gated_mlp(f"{layer}.mlp", text["hidden_size"], text["intermediate_size"])
    return tensors
