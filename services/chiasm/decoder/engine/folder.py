"""The folder that vLLM loads: the checkpoint, seen as a text-only model with no remote code."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chiasm.decoder.plugin.entry_points import ARCHITECTURE, GRID_ARCHITECTURE, HYBRID_ARCHITECTURE
from chiasm.decoder.settings import LASTING_TMPDIR
from chiasm.models.checkpoint.files import INDEX, Checkpoint
from chiasm.models.checkpoint.quantization import (
    MODELOPT_CONFIG,
    quantization_of,
    with_engine_names,
)
from chiasm.models.family import Family, Language
from chiasm.models.identity import config_id
from chiasm.models.vocabulary import load_vocabulary
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import StartupError

MAX_FOLDERS = 256  # the most decoders of one model on one machine


@contextmanager
def engine_folder(checkpoint: Checkpoint, family: Family) -> Iterator[Path]:
    """An empty, private folder for the engine. Its path is the same at the next start, because the
    path is in the key of vLLM's compile cache. A lock keeps other decoders out, and ends with the
    process, so a killed decoder's folder is reused."""
    parent = Path(os.environ.get(LASTING_TMPDIR) or tempfile.gettempdir())
    model = digest(config_id(family), json.dumps(quantization_of(checkpoint), sort_keys=True))
    for number in range(MAX_FOLDERS):
        folder = parent / f"chiasm-engine-{model.hex()[:8]}-{number}"
        with ExitStack() as held:
            try:
                folder.mkdir(0o700, exist_ok=True)
                handle = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
                held.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(handle)
                is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
                if not (is_private and os.path.samestat(status, folder.lstat())):
                    continue
                for leftover in folder.iterdir():
                    leftover.unlink()
            except OSError:  # the folder is another decoder's, or another user's
                continue
            held.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            return
    raise StartupError(f"cannot make a folder for the engine in {parent}; set another TMPDIR")


def write_engine_folder(folder: Path, checkpoint: Checkpoint, family: Family) -> None:
    """Fills the folder. Weights are linked, not copied; the model class renames them on load."""
    vocabulary = load_vocabulary(checkpoint, family)
    config = {key: value for key, value in family.language.config.items() if key != "auto_map"}
    config["architectures"] = [_wrapper(family.language)]
    if quantization := quantization_of(checkpoint):
        # Settings without a quant_method go back into ModelOpt's own file, where vLLM reads them.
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
    checkpoint.fetch(checkpoint.shards)
    sizes = ((checkpoint.folder / shard).stat().st_size for shard in checkpoint.shards)
    config["chiasm"]["weight_bytes"] = sum(sizes)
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
    index = [INDEX] if checkpoint.has(INDEX) else []
    for name in [*checkpoint.shards, *index]:
        (folder / name).symlink_to(checkpoint.folder / name)


def _wrapper(language: Language) -> str:
    if language.num_linear_layers:
        return HYBRID_ARCHITECTURE
    return GRID_ARCHITECTURE if language.has_grid_positions else ARCHITECTURE
