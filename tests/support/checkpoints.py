"""Tiny checkpoints, as they come or with changed settings."""

import copy
from dataclasses import replace

from chiasm.tools.tiny.command import TINY_MODELS
from chiasm.tools.tiny.writer import write_tiny_model

FAMILY_NAMES = ["kimi-vl", "kimi-k2.5", "aria", "smolvlm"]
QWEN_NAMES = ["qwen3-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe"]


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return copy.deepcopy(base) | {k: merged(base.get(k), v) for k, v in changes.items()}


def write_checkpoint(family, folder, seed=0, **changes):
    """Each keyword names a JSON file, and gives the values to merge into it."""
    model = TINY_MODELS[family]()
    files = merged(dict(model.files), {f"{name}.json": value for name, value in changes.items()})
    width = files["config.json"]["vision_config"]["hidden_size"]
    unused = model.unused if family in QWEN_NAMES else dict.fromkeys(model.unused, (width,))
    write_tiny_model(replace(model, files=files, unused=unused), folder, seed)
    return folder


def tower_sizes(**sizes):
    """Changes to a config, in both of the spellings that the families use."""
    config = {"vision_config": sizes | {f"vt_{name}": size for name, size in sizes.items()}}
    if "hidden_size" in sizes:
        config["projection_hidden_size"] = sizes["hidden_size"]
    return config
