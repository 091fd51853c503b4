"""Gets a model ready for the engine: its folder, its family and the engine's arguments."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm import AsyncEngineArgs

from chiasm.decoder.engine.arguments import build_engine_args, engine_dtype
from chiasm.decoder.engine.folder import link_weights, write_notes
from chiasm.decoder.engine.vllm_flags import note_unneeded
from chiasm.decoder.plugin import notes
from chiasm.decoder.plugin.entry_points import install_model_hooks
from chiasm.decoder.settings import DecoderSettings
from chiasm.models import identity
from chiasm.models.adapters import Adapter, load_adapters
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import Family, NativeFamily
from chiasm.models.registry import is_tuned, known_family, load_native
from chiasm.models.split.config import check_kind, engineless_args, model_arguments, refusing
from chiasm.models.split.describe import describe
from chiasm.models.vllm_folder import write_vllm_folder
from chiasm.runtime.errors import StartupError
from chiasm.wire.v1.peer_pb2 import DescribeResponse

if TYPE_CHECKING:
    from chiasm.decoder.parsers import VllmParsers


@dataclass(frozen=True)
class EngineModel:
    checkpoint: Checkpoint
    shared: Checkpoint  # the files to hand out
    family: Family
    args: AsyncEngineArgs
    adapters: list[Adapter]
    parsers: "VllmParsers | None"

    def description(self) -> DescribeResponse:
        """For a generic family, this needs the engine to have loaded the model."""
        tower = notes.read(Path(self.args.model), notes.TOWER_TENSORS)
        if tower is None and not isinstance(self.family, NativeFamily):
            raise StartupError(f"--load-format {self.args.load_format} would keep the tower")
        description = identity.origin(self.checkpoint, self.family)
        description.config_id = identity.config_id(self.family)
        description.tokenizer_id = identity.tokenizer_id(self.shared, self.family)
        description.weights_id = identity.weights_id(self.checkpoint)
        description.dtype = self.args.dtype
        description.fingerprint = identity.embedding_fingerprint(
            self.checkpoint, self.family, self.args.dtype, tower or ()
        )
        return description


def prepare_model(folder: Path, checkpoint: Checkpoint, options: DecoderSettings) -> EngineModel:
    """Fills the empty folder. Whatever can be refused is, before the weights are fetched."""
    install_model_hooks()
    native = load_native(checkpoint) if is_tuned(checkpoint, options.encoder_impl) else None
    known = native or known_family(checkpoint)
    if known and options.tool_call_parser:
        note_unneeded("tool-call-parser", "this family's tool calls are always read")
    if native and options.trust_remote_code:
        note_unneeded("trust-remote-code", "this family runs no code from its checkpoint")
    names = options.served_model_name or [options.model]
    adapters = load_adapters(options.lora_modules, native, names)
    write_vllm_folder(folder, checkpoint, options)

    family: Family
    with refusing(checkpoint):
        of_model, parsers = model_arguments(folder, checkpoint, options), None
        if native:
            family, shared = native, checkpoint
            of_model["mm_processor_kwargs"] = None  # its preprocessors apply them
        else:
            args = engineless_args(folder, checkpoint, options, engine_dtype(options))
            check_kind(config := args.create_model_config())
            if not known:
                from chiasm.decoder.parsers import VllmParsers  # a tuned family spares this import

                parsers = VllmParsers(options, config)
            described = describe(checkpoint, config, parsers.names if parsers else None)
            family, shared = described.family, described.shared
        write_notes(folder, checkpoint, shared, family, adapters)
        args = build_engine_args(options, family, of_model, adapters)
    if isinstance(family, NativeFamily):
        identity.vision_headers(checkpoint, family)  # refuses a tower that no encoder could load
    link_weights(folder, checkpoint)
    return EngineModel(checkpoint, shared, family, args, adapters, parsers)
