"""The further folders of a sentence-transformers checkpoint, which say how it pools."""

import json
from pathlib import Path

from chiasm.models.checkpoint.files import SINGLE_SHARD, Checkpoint
from chiasm.runtime.errors import StartupError

MODULES = "modules.json"
# vLLM would skip a module of any other class.
KNOWN_MODULES = ("Transformer", "Pooling", "Normalize", "Dense")


def module_files(checkpoint: Checkpoint) -> list[str]:
    """Their paths in the checkpoint's folder. Fetches those that hold weights."""
    if not checkpoint.has(MODULES):
        return []
    try:
        modules = [(m["type"], m["path"]) for m in json.loads(checkpoint.read(MODULES))]
    except (ValueError, LookupError, TypeError):
        raise StartupError(f"{MODULES} of {checkpoint.name} is not a list of modules") from None
    files = []
    for module, folder in modules:
        kind = str(module).rpartition(".")[2]
        if kind not in KNOWN_MODULES:
            raise StartupError(f"vLLM would skip the module {module} of {checkpoint.name}")
        if len(Path(folder).parts) > 1 or folder.startswith((".", "/")):
            raise StartupError(f"{MODULES} of {checkpoint.name} names {folder}, outside its folder")
        if kind in ("Pooling", "Dense"):
            files.append(f"{folder}/config.json")
            checkpoint.json(files[-1])  # or vLLM would pool in its usual way
        if kind == "Dense":
            files.append(f"{folder}/{SINGLE_SHARD}")
            checkpoint.fetch(files[-1:])
    return files
