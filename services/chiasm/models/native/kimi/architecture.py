"""The sizes and the published tensors of Kimi's tower, projector and decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from chiasm.models.checkpoint.shapes import Shapes, decoder_frame, gated_mlp, layer_norm, linear
from chiasm.models.vision import Vision
from chiasm.runtime.errors import StartupError

LANGUAGE = "language_model."
PATCH_EMBED = "vision_tower.patch_embed"
ENCODER = "vision_tower.encoder"
# transformers saves Kimi-K2.5 under some names that are neither its own nor the published ones.
RESAVED_PREFIXES = {
    f"{LANGUAGE}model.blocks.": f"{LANGUAGE}model.layers.",
    f"{ENCODER}.patch_embed.": f"{PATCH_EMBED}.",
    "model.mm_projector.": "mm_projector.",
}


def published_name(name: str) -> str:
    for resaved, published in RESAVED_PREFIXES.items():
        if name.startswith(resaved):
            return published + name.removeprefix(resaved)
    return name


@dataclass(frozen=True)
class MoonVitConfig:
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    patch_size: int
    merge_side: int
    table_size: tuple[int, int]  # rows and columns of the learned positions
    projector: tuple[str, ...]  # the names of its norm and its two linear layers
    projector_eps: float

    @classmethod
    def parse(cls, config: Mapping[str, Any], prefix: str, projector: tuple[str, ...]) -> Self:
        merge_rows, merge_columns = config["merge_kernel_size"]
        if merge_rows != merge_columns:
            raise StartupError("a merge_kernel_size that is not square is not supported")
        return cls(
            width=config[f"{prefix}hidden_size"],
            mlp_width=config[f"{prefix}intermediate_size"],
            num_layers=config[f"{prefix}num_hidden_layers"],
            num_heads=config[f"{prefix}num_attention_heads"],
            patch_size=config["patch_size"],
            merge_side=merge_rows,
            table_size=(config["init_pos_emb_height"], config["init_pos_emb_width"]),
            projector=projector,
            projector_eps=config.get("projector_ln_eps", 1e-5),
        )

    def vision(
        self, output_width: int, mean: Sequence[float], std: Sequence[float]
    ) -> Vision[Self]:
        tensors, head_size = self._shapes(output_width), self.width // self.num_heads
        return Vision(
            __package__, self, tensors, self.patch_size, head_size, mean, std, published_name
        )

    def _shapes(self, output_width: int) -> Shapes:
        width, merged = self.width, self.width * self.merge_side**2
        shapes: Shapes = {
            f"{PATCH_EMBED}.proj.weight": (width, 3, self.patch_size, self.patch_size),
            f"{PATCH_EMBED}.proj.bias": (width,),
            f"{PATCH_EMBED}.pos_emb.weight": (*self.table_size, width),
        }
        for index in range(self.num_layers):
            block = f"{ENCODER}.blocks.{index}"
            shapes |= layer_norm(f"{block}.norm0", width) | layer_norm(f"{block}.norm1", width)
            shapes |= linear(f"{block}.wqkv", width, 3 * width, bias=True)
            shapes |= linear(f"{block}.wo", width, width, bias=True)
            shapes |= linear(f"{block}.mlp.fc0", width, self.mlp_width, bias=True)
            shapes |= linear(f"{block}.mlp.fc1", self.mlp_width, width, bias=True)
        norm, first, second = self.projector
        return (
            shapes
            | layer_norm(f"{ENCODER}.final_layernorm", width)
            | layer_norm(norm, width)
            | linear(first, merged, merged, bias=True)
            | linear(second, merged, output_width, bias=True)
        )


def language_shapes(text: Mapping[str, Any]) -> Shapes:
    width, inner = text["hidden_size"], text["moe_intermediate_size"]
    num_experts = text["n_routed_experts"]
    shapes = decoder_frame(f"{LANGUAGE}model", f"{LANGUAGE}lm_head", text)
    for index in range(text["num_hidden_layers"]):
        layer = f"{LANGUAGE}model.layers.{index}"
        shapes |= _latent_attention(f"{layer}.self_attn", text)
        if index < text["first_k_dense_replace"] or index % text.get("moe_layer_freq", 1):
            shapes |= gated_mlp(f"{layer}.mlp", width, text["intermediate_size"])
            continue
        shapes |= linear(f"{layer}.mlp.gate", width, num_experts)
        shapes[f"{layer}.mlp.gate.e_score_correction_bias"] = (num_experts,)
        shapes |= gated_mlp(f"{layer}.mlp.shared_experts", width, inner * text["n_shared_experts"])
        for expert in range(num_experts):
            shapes |= _as_stored(gated_mlp(f"{layer}.mlp.experts.{expert}", width, inner), text)
    return shapes


def _latent_attention(name: str, text: Mapping[str, Any]) -> Shapes:
    width, heads, rank = text["hidden_size"], text["num_attention_heads"], text["kv_lora_rank"]
    plain, rotary, value = text["qk_nope_head_dim"], text["qk_rope_head_dim"], text["v_head_dim"]
    shapes = (
        linear(f"{name}.kv_a_proj_with_mqa", width, rank + rotary)
        | {f"{name}.kv_a_layernorm.weight": (rank,)}
        | linear(f"{name}.kv_b_proj", rank, heads * (plain + value))
        | linear(f"{name}.o_proj", heads * value, width)
    )
    if not (query_rank := text.get("q_lora_rank")):
        return shapes | linear(f"{name}.q_proj", width, heads * (plain + rotary))
    return (
        shapes
        | linear(f"{name}.q_a_proj", width, query_rank)
        | {f"{name}.q_a_layernorm.weight": (query_rank,)}
        | linear(f"{name}.q_b_proj", query_rank, heads * (plain + rotary))
    )


def _as_stored(weights: Shapes, text: Mapping[str, Any]) -> Shapes:
    """Quantised experts are packed into 32-bit words, with a scale for each group of inputs."""
    quantization = text.get("quantization_config") or {}
    if quantization.get("format") != "pack-quantized":
        return weights
    scheme = next(iter(quantization["config_groups"].values()))["weights"]
    stored: Shapes = {}
    for name, (outputs, inputs) in weights.items():
        stored[f"{name}_packed"] = (outputs, inputs * scheme["num_bits"] // 32)
        stored[f"{name}_scale"] = (outputs, inputs // scheme["group_size"])
        stored[f"{name}_shape"] = (2,)
    return stored
