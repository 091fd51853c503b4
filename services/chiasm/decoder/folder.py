"""The folder that vLLM loads: the checkpoint, seen as a text-only model with no remote code."""

import json
from pathlib import Path

from chiasm.decoder.plugin import ARCHITECTURE, GRID_ARCHITECTURE, HYBRID_ARCHITECTURE
from chiasm.models.checkpoint import INDEX, Checkpoint
from chiasm.models.family import Family, Language
from chiasm.models.quantization import MODELOPT_CONFIG, quantization_of, with_engine_names
from chiasm.models.vocabulary import load_vocabulary


def write_engine_folder(folder: Path, checkpoint: Checkpoint, family: Family) -> None:
    """Weights are linked, not copied. The model class renames them as they load."""
    vocabulary = load_vocabulary(checkpoint, family)
    config = {key: value for key, value in family.language.config.items() if key != "auto_map"}
    config["architectures"] = [_wrapper(family.language)]
    if quantization := quantization_of(checkpoint):
        # ModelOpt's file of its own is told from a quantization_config by where it lies.
        if "quant_method" in quantization:
            config["quantization_config"] = with_engine_names(quantization)
        else:
            config.pop("quantization_config", None)
            (folder / MODELOPT_CONFIG).write_text(json.dumps(with_engine_names(quantization)))
    # Speculative decoding reads this from any multimodal model that it does not know.
    config["image_token_index"] = family.chat.placeholder_id
    config["chiasm"] = {
        "architecture": family.language.architecture,
        "package": family.language.package,
        "prefixes": family.language.prefixes,
        "max_unit_rows": family.media.max_unit_rows,
        "embedding_width": family.embedding_width,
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


def _wrapper(language: Language) -> str:
    if language.num_linear_layers:
        return HYBRID_ARCHITECTURE
    return GRID_ARCHITECTURE if language.has_grid_positions else ARCHITECTURE
