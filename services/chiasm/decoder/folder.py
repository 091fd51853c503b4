"""The folder that vLLM loads: the checkpoint, seen as a text-only model with no remote code."""

import json
from pathlib import Path

from chiasm.decoder.plugin import ARCHITECTURE
from chiasm.models.checkpoint import INDEX, Checkpoint
from chiasm.models.family import Family
from chiasm.models.vocabulary import load_vocabulary


def write_engine_folder(folder: Path, checkpoint: Checkpoint, family: Family) -> None:
    """Weights are linked, not copied. The model class renames them as they load."""
    vocabulary = load_vocabulary(checkpoint, family)
    config = {key: value for key, value in family.language.config.items() if key != "auto_map"}
    config["architectures"] = [ARCHITECTURE]
    config["chiasm"] = {
        "architecture": family.language.architecture,
        "package": family.language.package,
        "max_unit_rows": family.media.max_unit_rows,
    }
    files = {
        "config.json": config,
        # Only the end tokens: the gateway applies the checkpoint's sampling defaults.
        "generation_config.json": {"eos_token_id": vocabulary.end_token_ids},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": vocabulary.grammar_end_token,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "tokenizer.json").write_text(vocabulary.tokenizer_json, encoding="utf-8")
    checkpoint.fetch(checkpoint.shards)
    for name in [*checkpoint.shards, *[INDEX] * checkpoint.has(INDEX)]:
        (folder / name).symlink_to(checkpoint.folder / name)
