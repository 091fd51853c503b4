"""Loads vLLM's tower, for a model that has no tuned one. vLLM is imported only then."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from chiasm.encoder.model import take_device
from chiasm.encoder.settings import EncoderOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.vllm_folder import write_vllm_folder
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.imports import large_import
from chiasm.runtime.host.installation import require_engine
from chiasm.runtime.settings import CPU_OPERATORS

if TYPE_CHECKING:
    from chiasm.models.split.describe import Described
    from chiasm.models.split.tower import VllmTower

NATIVE_OPTIONS = ("attention_kernel", "fused_steps")


@dataclass(frozen=True)
class GenericTower:
    described: "Described"
    tower: "VllmTower | None"  # None for a model that takes only text


def load_generic_tower(
    folder: Path, checkpoint: Checkpoint, options: EncoderOptions, *, real: bool = True
) -> GenericTower:
    """Fills the empty `folder`, and proves the split. Without `real` weights, none is fetched."""
    for name in NATIVE_OPTIONS:
        if getattr(options, name) != EncoderOptions.model_fields[name].default:
            raise StartupError(f"--{name.replace('_', '-')} is only for Chiasm's own towers")
    require_engine(allow_untested=True)  # the proof does not rest on a release
    device, dtype = take_device(options)
    on_cpu = str(int(device.type == "cpu"))
    if os.environ.setdefault(CPU_OPERATORS, on_cpu) != on_cpu:
        raise StartupError(
            "in one process, vLLM's tower and its engine need the same kind of device"
        )
    os.environ.setdefault(
        "VLLM_LOGGING_LEVEL", "DEBUG" if options.log_level == "debug" else "ERROR"
    )
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    with large_import():
        from chiasm.models.split.config import check_kind, engineless_args, refusing
        from chiasm.models.split.describe import describe
        from chiasm.models.split.tower import VllmTower

    write_vllm_folder(folder, checkpoint, options, quantized=False)
    with refusing(checkpoint):
        args = engineless_args(folder, checkpoint, options, str(dtype).removeprefix("torch."))
        check_kind(args.create_model_config())
        config = args.create_engine_config()
        described = describe(checkpoint, config.model_config)
        if described.processor is None:
            return GenericTower(described, None)
        return GenericTower(described, VllmTower(checkpoint, config, described, device, real=real))
