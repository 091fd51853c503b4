"""A model's and a workload's sizes, from the checkpoint's configuration. No weights are read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.checkpoint.quantization import quantization_of
from chiasm.models.family import NativeFamily
from chiasm.models.media import Size

VALUE_BYTES = 2  # bfloat16
FOUR_BIT_BYTES = 0.5625  # for a weight, including its share of the scales


@dataclass(frozen=True)
class Workload:
    rate: float = 1  # requests a second
    images: float = 1  # in a request
    image_size: Size = (1280, 720)
    low_detail: bool = False
    repeat_share: float = 0  # the share of images that have been seen before
    text_tokens: float = 100
    output_tokens: float = 200
    limits_s: Mapping[str, float] = field(default_factory=dict)  # ttft and tpot


@dataclass(frozen=True)
class ImageSizes:
    tokens: int
    tower_flops: float
    pixels: int  # the decoded image's, plus its resized units'
    num_units: int
    embedding_bytes: int

    @classmethod
    def of(cls, family: NativeFamily, size: Size, low_detail: bool) -> "ImageSizes":
        units = (
            (family.media.cheapest() if low_detail else family.media).plan_image(size).layout.units
        )
        tower = getattr(family.vision.config, "siglip", family.vision.config)
        patches = [unit.num_patches(family.vision.patch_size) for unit in units]
        tokens = sum(unit.num_rows for unit in units)
        in_blocks = tower.num_layers * tower.width * (4 * tower.width + 2 * tower.mlp_width)
        others = max(0, sum(map(math.prod, family.vision.tensors.values())) - in_blocks)
        attention = 4 * tower.num_layers * tower.width * sum(count**2 for count in patches)
        return cls(
            tokens=tokens,
            tower_flops=2 * in_blocks * sum(patches) + attention + 2 * others * tokens,
            pixels=size[0] * size[1] + sum(unit.height * unit.width for unit in units),
            num_units=len(units),
            embedding_bytes=tokens * family.embedding_width * VALUE_BYTES,
        )


@dataclass(frozen=True)
class LanguageSizes:
    dense_bytes: float  # the weights that every step reads
    expert_bytes: float
    other_bytes: float  # the token embedding table
    active_share: float  # the share of the experts that one token uses
    token_flops: float  # without attention
    pair_flops: float  # of attention, for one token and one before it
    kv_bytes: float  # for a token
    kv_heads: int  # over which the cache can be spread
    state_bytes: float  # of linear attention, for a sequence
    num_layers: int
    context: int

    @property
    def weight_bytes(self) -> float:
        return self.dense_bytes + self.expert_bytes + self.other_bytes

    @classmethod
    def of(cls, checkpoint: Checkpoint, family: NativeFamily) -> "LanguageSizes":
        config, language = family.language.config, family.language
        counts, sizes = (dict.fromkeys(("dense", "expert", "other"), 0.0) for _ in range(2))
        tensors = language.tensors()
        # Kimi-K2.5 lists its packed shapes.
        is_packed = any(name.endswith("_packed") for name in tensors)
        weight_bytes = VALUE_BYTES if is_packed else _weight_bytes(quantization_of(checkpoint))
        for name, shape in tensors.items():
            kind = (
                "expert" if ".experts." in name else "other" if "embed_tokens" in name else "dense"
            )
            count = math.prod(shape)
            if name.endswith("_packed"):  # eight weights in a word
                count, size = 8 * count, 4.0 * count
            elif name.endswith(("_scale", "_shape")):
                count, size = 0, VALUE_BYTES * count
            else:
                size = count * (
                    weight_bytes if ".layers." in name and len(shape) > 1 else VALUE_BYTES
                )
            counts[kind] += count
            sizes[kind] += size
        num_experts = language.num_experts or 1
        share = config.get("num_experts_per_tok", 1) / num_experts
        heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
        attending = layers - language.num_linear_layers
        if "kv_lora_rank" in config:
            kv_heads, kv_values = 1, config["kv_lora_rank"] + config["qk_rope_head_dim"]
            head = (
                config["qk_nope_head_dim"] + config["qk_rope_head_dim"] + config["v_head_dim"]
            ) / 2
        else:
            kv_heads = config.get("num_key_value_heads") or heads
            head = config.get("head_dim") or language.width // heads
            kv_values = 2 * kv_heads * head
        state = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
        return cls(
            dense_bytes=sizes["dense"],
            expert_bytes=sizes["expert"],
            other_bytes=sizes["other"],
            active_share=share,
            token_flops=2 * (counts["dense"] + share * counts["expert"]),
            pair_flops=4 * attending * heads * head,
            kv_bytes=attending * kv_values * VALUE_BYTES,
            kv_heads=kv_heads,
            state_bytes=4 * language.num_linear_layers * math.prod(config.get(k, 0) for k in state),
            num_layers=layers,
            context=config["max_position_embeddings"],
        )

    def prefill_flops(self, tokens: float) -> float:
        return tokens * self.token_flops + tokens**2 / 2 * self.pair_flops


def _weight_bytes(quantization: Mapping[str, Any]) -> float:
    """The bytes in one weight of a layer. Layers left unquantised are counted as quantised."""
    settings = quantization.get("quantization", quantization)
    groups = settings.get("config_groups", {}).values()
    bits = [
        settings.get("bits"),
        *((group.get("weights") or {}).get("num_bits") for group in groups),
    ]
    method = f"{settings.get('quant_method')} {settings.get('quant_algo')}".lower()
    if not quantization:
        return VALUE_BYTES
    return FOUR_BIT_BYTES if 4 in bits or "fp4" in method else 1
