"""The sizes and the published tensors of Qwen's tower, mergers and decoders."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from chiasm.models.checkpoint.shapes import Shapes, decoder_frame, gated_mlp, layer_norm, linear
from chiasm.models.vision import Vision
from chiasm.runtime.errors import StartupError

TOWER = "model.visual"
LANGUAGE = "model.language_model"
PATCH_FRAMES = 2

# How a layer's experts are stored: in two tensors, with each expert's outputs or its inputs first,
# or in three tensors for each expert.
ExpertLayout: TypeAlias = Literal["fused", "transposed", "separate"]


@dataclass(frozen=True)
class TowerConfig:
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    patch_size: int
    merge_side: int
    table_side: int  # of the learned positions, in patches
    output_width: int
    # Blocks whose output also goes, through a merger of its own, to the first language layers.
    deepstack_layers: tuple[int, ...]

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        expected = {"hidden_act": "gelu_pytorch_tanh", "temporal_patch_size": PATCH_FRAMES}
        for name, value in expected.items():
            if config.get(name, value) != value:
                raise StartupError(
                    f"a vision tower with the {name} {config[name]} is not supported"
                )
        return cls(
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            num_layers=config["depth"],
            num_heads=config["num_heads"],
            patch_size=config["patch_size"],
            merge_side=config["spatial_merge_size"],
            table_side=math.isqrt(config["num_position_embeddings"]),
            output_width=config["out_hidden_size"],
            deepstack_layers=tuple(config.get("deepstack_visual_indexes") or ()),
        )

    @property
    def embedding_width(self) -> int:
        """A row is the main merger's output, and then each deepstack level's."""
        return self.output_width * (1 + len(self.deepstack_layers))

    def vision(self, mean: Sequence[float], std: Sequence[float]) -> Vision[Self]:
        return Vision(
            __package__,
            self,
            self._shapes(),
            self.patch_size,
            self.width // self.num_heads,
            mean,
            std,
            embedding_width=self.embedding_width,
        )

    def _shapes(self) -> Shapes:
        width, patch, merged = self.width, self.patch_size, self.width * self.merge_side**2
        shapes: Shapes = {
            f"{TOWER}.patch_embed.proj.weight": (width, 3, PATCH_FRAMES, patch, patch),
            f"{TOWER}.patch_embed.proj.bias": (width,),
            f"{TOWER}.pos_embed.weight": (self.table_side**2, width),
        }
        for index in range(self.num_layers):
            block = f"{TOWER}.blocks.{index}"
            shapes |= layer_norm(f"{block}.norm1", width) | layer_norm(f"{block}.norm2", width)
            shapes |= linear(f"{block}.attn.qkv", width, 3 * width, bias=True)
            shapes |= linear(f"{block}.attn.proj", width, width, bias=True)
            shapes |= linear(f"{block}.mlp.linear_fc1", width, self.mlp_width, bias=True)
            shapes |= linear(f"{block}.mlp.linear_fc2", self.mlp_width, width, bias=True)
        levels = [f"deepstack_merger_list.{n}" for n in range(len(self.deepstack_layers))]
        for name in ["merger", *levels]:
            shapes |= layer_norm(f"{TOWER}.{name}.norm", width if name == "merger" else merged)
            shapes |= linear(f"{TOWER}.{name}.linear_fc1", merged, merged, bias=True)
            shapes |= linear(f"{TOWER}.{name}.linear_fc2", merged, self.output_width, bias=True)
        return shapes


def language_shapes(text: Mapping[str, Any], experts: ExpertLayout) -> Shapes:
    shapes = decoder_frame(LANGUAGE, "lm_head", text)
    kinds = text.get("layer_types") or ["full_attention"] * text["num_hidden_layers"]
    for index, kind in enumerate(kinds):
        layer = f"{LANGUAGE}.layers.{index}"
        if kind == "linear_attention":
            shapes |= _linear_attention(f"{layer}.linear_attn", text)
        else:
            shapes |= _attention(f"{layer}.self_attn", text)
        shapes |= _mlp(f"{layer}.mlp", index, text, experts)
    return shapes


def draft_shapes(text: Mapping[str, Any]) -> Shapes:
    """Qwen3.5's head for multi-token prediction, which only speculative decoding loads."""
    width, layer = text["hidden_size"], "mtp.layers.0"
    norms = ["mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"]
    norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    return (
        {f"{name}.weight": (width,) for name in norms}
        | linear("mtp.fc", 2 * width, width)
        | _attention(f"{layer}.self_attn", text)
        | _mlp(f"{layer}.mlp", 0, text, "separate")
    )


def _attention(name: str, text: Mapping[str, Any]) -> Shapes:
    width, head = text["hidden_size"], text["head_dim"]
    queries, keys = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
    gated = text["model_type"].startswith("qwen3_5")  # q_proj then also gives the output's gate
    return (
        linear(f"{name}.q_proj", width, 2 * queries if gated else queries)
        | linear(f"{name}.k_proj", width, keys)
        | linear(f"{name}.v_proj", width, keys)
        | linear(f"{name}.o_proj", queries, width)
        | {f"{name}.q_norm.weight": (head,), f"{name}.k_norm.weight": (head,)}
    )


def _linear_attention(name: str, text: Mapping[str, Any]) -> Shapes:
    width, heads = text["hidden_size"], text["linear_num_value_heads"]
    keys = text["linear_num_key_heads"] * text["linear_key_head_dim"]
    values = heads * text["linear_value_head_dim"]
    return (
        linear(f"{name}.in_proj_qkv", width, 2 * keys + values)
        | linear(f"{name}.in_proj_z", width, values)
        | linear(f"{name}.in_proj_a", width, heads)
        | linear(f"{name}.in_proj_b", width, heads)
        | linear(f"{name}.out_proj", values, width)
        | {
            f"{name}.conv1d.weight": (2 * keys + values, 1, text["linear_conv_kernel_dim"]),
            f"{name}.A_log": (heads,),
            f"{name}.dt_bias": (heads,),
            f"{name}.norm.weight": (text["linear_value_head_dim"],),
        }
    )


def _mlp(name: str, index: int, text: Mapping[str, Any], layout: ExpertLayout) -> Shapes:
    width, count = text["hidden_size"], text.get("num_experts")
    dense = index in (text.get("mlp_only_layers") or ())
    if not count or dense or (index + 1) % text.get("decoder_sparse_step", 1):
        return gated_mlp(name, width, text["intermediate_size"])
    inner = text["moe_intermediate_size"]
    shapes = linear(f"{name}.gate", width, count)
    if shared := text.get("shared_expert_intermediate_size"):
        shapes |= gated_mlp(f"{name}.shared_expert", width, shared)
        shapes |= linear(f"{name}.shared_expert_gate", width, 1)
    if layout == "separate":
        for expert in range(count):
            shapes |= gated_mlp(f"{name}.experts.{expert}", width, inner)
        return shapes
    for part, sizes in {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}.items():
        shapes[f"{name}.experts.{part}"] = (count, *(sizes if layout == "fused" else sizes[::-1]))
    return shapes
