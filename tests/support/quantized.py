"""Tiny checkpoints in the layouts that quantisers write. Only int8's values mean anything."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint

FP8 = torch.float8_e4m3fn
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}


def _fp8(weight):
    blocks = [-(-side // 128) for side in weight.shape]
    return {"weight": weight.to(FP8), "weight_scale_inv": torch.ones(blocks)}


def _nvfp4(weight):
    outputs, inputs = weight.shape
    return {
        "weight": torch.zeros(outputs, inputs // 2, dtype=torch.uint8),
        "weight_scale": torch.ones(outputs, inputs // 16).to(FP8),
        "weight_scale_2": torch.tensor(1.0),
        "input_scale": torch.tensor(1.0),
    }


def _awq(weight):
    outputs, inputs = weight.shape
    return {
        "qweight": torch.zeros(inputs, outputs // 8, dtype=torch.int32),
        "qzeros": torch.zeros(inputs // 128, outputs // 8, dtype=torch.int32),
        "scales": torch.ones(inputs // 128, outputs, dtype=torch.float16),
    }


def _int8(weight):
    scale = weight.float().abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


# Each method's tensors for a weight, its settings, and the key of its skip list.
METHODS = {
    "fp8": (
        _fp8,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "modules_to_not_convert",
    ),
    "nvfp4": (
        _nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        "ignore",
    ),
    "awq": (
        _awq,
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "zero_point": True,
            "version": "gemm",
        },
        "modules_to_not_convert",
    ),
    "int8": (
        _int8,
        {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": INT8 | {"strategy": "channel"},
                    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
                }
            },
        },
        "ignore",
    ),
}


def write_quantized(family, folder, method, chosen):
    """Quantises the linear layers whose published names `chosen` likes, and lists the others."""
    pack, settings, skip_key = METHODS[method]
    tensors, skipped = {}, []
    for shard in list(write_checkpoint(family, folder).glob("*.safetensors*")):
        stored = load_file(shard) if shard.suffix == ".safetensors" else {}
        for name, tensor in stored.items():
            layer = name.removesuffix(".weight")
            if tensor.ndim == 2 and chosen(layer):
                tensors |= {f"{layer}.{part}": value for part, value in pack(tensor).items()}
            else:
                tensors[name] = tensor.clone()
                skipped += [layer] * (tensor.ndim == 2)
        shard.unlink()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings | {skip_key: skipped}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
