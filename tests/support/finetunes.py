"""Checkpoints and adapters, as transformers and PEFT save them for a fine-tuner."""

import json

import peft
import torch
import transformers
from safetensors.torch import save_file

PROJECTIONS = r"(q|k|v|o|gate|up|down)_proj"


def resave(source, folder, dtype="auto"):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=dtype)
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(folder)
    return folder


def write_adapter(model, folder, targets, seed=0, rank=4, scale=0.03):
    """Puts a random adapter into `model` itself, on the layers that the regex names."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # zero at first, which would change nothing
            parameter.data.normal_(std=scale)
    adapted.requires_grad_(False).save_pretrained(folder)
    return folder


def write_eagle3(target, folder):
    """A draft model with random weights, in the layout that vLLM loads for EAGLE3."""
    text = json.loads((target / "config.json").read_text())["text_config"]
    width, vocabulary = text["hidden_size"], text["vocab_size"]
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLMEagle3"],
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=1,
        vocab_size=vocabulary,
        draft_vocab_size=vocabulary,
    )
    norms = ["hidden_norm", "input_layernorm", "post_attention_layernorm"]
    shapes = {"fc": (width, 3 * width), "lm_head": (vocabulary, width), "norm": (width,)}
    shapes |= {f"midlayer.{name}": (width,) for name in norms}
    shapes |= {f"midlayer.self_attn.{name}_proj": (width, 2 * width) for name in "qkv"}
    square = ["self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    shapes |= {f"midlayer.{name}": (width, width) for name in square}
    config.save_pretrained(folder)
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(shape) / 10 for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
