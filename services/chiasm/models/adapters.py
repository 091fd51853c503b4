"""LoRA adapters, as PEFT saves them, checked against the model that they are to change."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chiasm.models.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from chiasm.models.family import Family
from chiasm.runtime.errors import StartupError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE = "merge it into the model with PEFT's merge_and_unload(), and serve that"
LAYER_OF = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.lora_(?:embedding_)?[AB]\b")


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    rank: int


def load_adapters(
    specs: Sequence[str], family: Family, model_names: Sequence[str]
) -> list[Adapter]:
    """Each spec is NAME=FOLDER or NAME=HUB_ID."""
    adapters: dict[str, Adapter] = {}
    for spec in specs:
        name, _, source = spec.partition("=")
        if not (name and source):
            raise StartupError(f"--lora-modules takes NAME=PATH, not {spec}")
        if name in adapters or name in model_names:
            raise StartupError(f"--lora-modules: the name {name} is taken")
        adapters[name] = _load(name, ModelFiles(source), family)
    return list(adapters.values())


def _load(name: str, files: ModelFiles, family: Family) -> Adapter:
    config = files.json(ADAPTER_CONFIG)
    if config.get("peft_type", "LORA") != "LORA":
        raise StartupError(f"the adapter {name} is {config['peft_type']}, not LoRA; {MERGE}")
    tensors = files.headers([ADAPTER_WEIGHTS], fetch=True)
    adaptable = _adaptable_layers(family)
    for tensor in tensors:
        # PEFT also saves the embeddings that an adapter wraps, and vLLM keeps the model's own.
        if not (found := LAYER_OF.match(tensor)) and ".base_layer." in tensor:
            continue
        layer = found[1] if found else tensor
        # vLLM would skip a layer that it does not know by this name, and say nothing.
        if not (found and family.language.engine_name(f"{layer}.") in adaptable):
            known = family.language.engine_name(layer.removeprefix("base_model.model."))
            what = "which the engine cannot adapt" if known else "in the vision tower or projector"
            raise StartupError(f"the adapter {name} changes {layer}, {what}; {MERGE}")
    ranks = [config.get("r", 8), *(config.get("rank_pattern") or {}).values()]
    return Adapter(name, files.folder, max(ranks))


def _adaptable_layers(family: Family) -> set[str | None]:
    """The layers that an adapter may change, by the engine's names, each ending in a dot."""
    language = family.language
    return {"lm_head."} | {  # a tied head is not among the tensors
        language.engine_name(name.rpartition(".")[0] + ".")
        for name, shape in language.tensors().items()
        if len(shape) > 1 and not any(part in name for part in language.unadaptable)
    }
