"""The folder that the engine loads."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chiasm.decoder.plugin import notes
from chiasm.decoder.plugin.notes import Notes
from chiasm.decoder.settings import LASTING_TMPDIR
from chiasm.models.adapters import Adapter
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.checkpoint.quantization import (
    quantization_of,
)
from chiasm.models.family import Family, NativeFamily
from chiasm.models.registry import known_family
from chiasm.models.vocabulary import load_vocabulary
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import StartupError

MAX_FOLDERS = 256  # the most decoders of one model on one machine


@contextmanager
def engine_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """An empty, private folder for the engine. Its path is the same at the next start, because the
    path is in the key of vLLM's compile cache. A lock keeps other decoders out, and ends with the
    process, so a killed decoder's folder is reused."""
    parent = Path(os.environ.get(LASTING_TMPDIR) or tempfile.gettempdir())
    model = digest(json.dumps([checkpoint.config, quantization_of(checkpoint)], sort_keys=True))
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
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            except OSError:  # the folder is another decoder's, or another user's
                continue
            held.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            return
    raise StartupError(f"cannot make a folder for the engine in {parent}; set another TMPDIR")


def write_notes(
    folder: Path,
    checkpoint: Checkpoint,
    shared: Checkpoint,
    family: Family,
    adapters: Sequence[Adapter],
) -> None:
    """Adds what the engine needs from us to a folder from `write_vllm_folder`."""
    end_token_ids = load_vocabulary(shared, family).end_token_ids
    # Only the end tokens: the gateway applies the checkpoint's sampling defaults.
    notes.leave(str(folder), "generation_config.json", {"eos_token_id": end_token_ids})
    ours = Notes(
        tokenizer_file=str(shared.folder / "tokenizer.json"),
        end_token_ids=end_token_ids,
        weight_bytes=checkpoint.weight_bytes,
        adapters={adapter.name: adapter.layers for adapter in adapters},
    )
    if isinstance(family, NativeFamily):
        ours.tokenizer_file = str(folder / "tokenizer.json")
        ours.max_unit_rows, ours.converter = family.media.max_unit_rows, family.language.converter
    elif (known := known_family(checkpoint)) and known.language.architecture == family.name:
        ours.converter = known.language.converter
    notes.leave(str(folder), notes.NOTES, ours.model_dump())


def link_weights(folder: Path, checkpoint: Checkpoint) -> None:
    checkpoint.fetch(checkpoint.shards)
    for shard in checkpoint.shards:
        (folder / shard).parent.mkdir(parents=True, exist_ok=True)
        (folder / shard).symlink_to(checkpoint.folder / shard)
