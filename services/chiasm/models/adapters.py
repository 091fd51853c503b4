"""LoRA adapters, as PEFT saves them, checked against the model that they are to change."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chiasm.models.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from chiasm.models.family import NativeFamily
from chiasm.runtime.errors import StartupError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE = "merge it into the model with PEFT's merge_and_unload(), and serve that"
# vLLM skips these with a warning, and when told not to, differs from PEFT or fails.
VOCABULARY_LAYERS = ("lm_head", "embed_tokens")
LAYER_OF = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.lora_(?:embedding_)?[AB]\b")


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    rank: int
    layers: tuple[str, ...]  # that it changes, as it names them


def load_adapters(
    specs: Sequence[str], family: NativeFamily | None, model_names: Sequence[str]
) -> list[Adapter]:
    """Each spec is NAME=FOLDER or NAME=HUB_ID. Without a tuned family, only the engine can tell
    whether an adapter fits."""
    adapters: dict[str, Adapter] = {}
    for spec in specs:
        name, _, source = spec.partition("=")
        if not (name and source):
            raise StartupError(f"--lora-modules takes NAME=PATH, not {spec}")
        if name in adapters or name in model_names:
            raise StartupError(f"--lora-modules: the name {name} is taken")
        adapters[name] = _load(name, ModelFiles(source), family)
    return list(adapters.values())


def _load(name: str, files: ModelFiles, family: NativeFamily | None) -> Adapter:
    config = files.json(ADAPTER_CONFIG)
    if config.get("peft_type", "LORA") != "LORA":
        raise StartupError(f"the adapter {name} is {config['peft_type']}, not LoRA; {MERGE}")
    layers = set()
    for tensor in files.headers([ADAPTER_WEIGHTS], fetch=True):
        if found := LAYER_OF.match(tensor):
            layers.add(found[1])
        # PEFT also saves the embeddings that an adapter wraps, and vLLM keeps the model's own.
        elif ".base_layer." not in tensor:
            whole = tensor.removeprefix("base_model.model.")
            in_tower = family is not None and not family.language.short_name(whole)
            raise refusal(name, tensor, in_tower=in_tower)
    for layer in sorted(layers):
        if layer.endswith(VOCABULARY_LAYERS):
            raise refusal(name, layer, in_tower=False)
    if family:
        adaptable = _adaptable_layers(family)
        for layer in sorted(layers):
            if (short := family.language.short_name(f"{layer}.")) not in adaptable:
                raise refusal(name, layer, in_tower=not short)
    ranks = [config.get("r", 8), *(config.get("rank_pattern") or {}).values()]
    return Adapter(name, files.folder, max(ranks), tuple(sorted(layers)))


def refusal(adapter: str, layer: str, *, in_tower: bool) -> StartupError:
    """vLLM would skip such a layer, and say nothing."""
    what = "in the vision tower or projector" if in_tower else "which the engine cannot adapt"
    return StartupError(f"the adapter {adapter} changes {layer}, {what}; {MERGE}")


def _adaptable_layers(family: NativeFamily) -> set[str | None]:
    """The layers that an adapter may change, by their short names, each ending in a dot."""
    language = family.language
    return {
        language.short_name(name.rpartition(".")[0] + ".")
        for name, shape in language.tensors().items()
        if len(shape) > 1 and not any(part in name for part in language.unadaptable)
    }
