"""Names and shapes of the tensors in building blocks that families share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from chiasm.runtime.errors import StartupError

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # by tensor name


def linear(name: str, inputs: int, outputs: int, *, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def layer_norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def gated_mlp(name: str, width: int, inner: int) -> Shapes:
    return (
        linear(f"{name}.gate_proj", width, inner)
        | linear(f"{name}.up_proj", width, inner)
        | linear(f"{name}.down_proj", inner, width)
    )


def llama_attention(name: str, config: Mapping[str, Any]) -> Shapes:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or width // heads
    kv_width = (config.get("num_key_value_heads") or heads) * head_size
    return (
        linear(f"{name}.q_proj", width, heads * head_size)
        | linear(f"{name}.k_proj", width, kv_width)
        | linear(f"{name}.v_proj", width, kv_width)
        | linear(f"{name}.o_proj", heads * head_size, width)
    )


def decoder_frame(body: str, head: str, config: Mapping[str, Any]) -> Shapes:
    """A language model's tensors, but for each layer's attention and MLP."""
    width, vocab_size = config["hidden_size"], config["vocab_size"]
    shapes: Shapes = {f"{body}.embed_tokens.weight": (vocab_size, width)}
    shapes[f"{body}.norm.weight"] = (width,)
    for layer in range(config["num_hidden_layers"]):
        shapes[f"{body}.layers.{layer}.input_layernorm.weight"] = (width,)
        shapes[f"{body}.layers.{layer}.post_attention_layernorm.weight"] = (width,)
    return shapes if config.get("tie_word_embeddings") else shapes | linear(head, width, vocab_size)


@dataclass(frozen=True)
class SiglipConfig:
    """The tower of SmolVLM and Aria."""

    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    image_size: int
    patch_size: int
    eps: float

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "SiglipConfig":
        """Reads a vision_config. The defaults are transformers', which checkpoints leave out."""
        if (activation := config.get("hidden_act", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
            raise StartupError(f"a vision tower with the activation {activation} is not supported")
        return cls(
            width=config.get("hidden_size", 1152),
            mlp_width=config.get("intermediate_size", 3072),
            num_layers=config.get("num_hidden_layers", 12),
            num_heads=config.get("num_attention_heads", 16),
            image_size=config.get("image_size", 224),
            patch_size=config.get("patch_size", 32),
            eps=config.get("layer_norm_eps", 1e-6),
        )

    @property
    def head_size(self) -> int:
        return self.width // self.num_heads

    @property
    def side(self) -> int:
        """The side of the position table, in patches."""
        return self.image_size // self.patch_size

    def shapes(self, name: str) -> Shapes:
        """The tower's tensors, without the final LayerNorm, which Aria does not use."""
        width, patch = self.width, self.patch_size
        shapes: Shapes = {
            f"{name}.embeddings.patch_embedding.weight": (width, 3, patch, patch),
            f"{name}.embeddings.patch_embedding.bias": (width,),
            f"{name}.embeddings.position_embedding.weight": (self.side**2, width),
        }
        for index in range(self.num_layers):
            layer = f"{name}.encoder.layers.{index}"
            for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
                shapes |= linear(f"{layer}.self_attn.{projection}", width, width, bias=True)
            shapes |= layer_norm(f"{layer}.layer_norm1", width)
            shapes |= layer_norm(f"{layer}.layer_norm2", width)
            shapes |= linear(f"{layer}.mlp.fc1", width, self.mlp_width, bias=True)
            shapes |= linear(f"{layer}.mlp.fc2", self.mlp_width, width, bias=True)
        return shapes
