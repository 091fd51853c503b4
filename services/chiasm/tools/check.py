"""`chiasm check`: what a checkpoint is and whether it is whole, without reading its weights."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Option

from chiasm.encoder.settings import EncoderOptions
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.checkpoint.files import INDEX, Checkpoint, TensorHeader
from chiasm.models.checkpoint.quantization import quantization_of
from chiasm.models.family import Family
from chiasm.models.media import MediaPlan
from chiasm.models.registry import is_tuned, load_native
from chiasm.models.tensor_check import tensor_problems
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.installation import require_engine
from chiasm.tools.options import REVISION_HELP, EncoderImpl, Model, TrustRemoteCode, encoder_options
from chiasm.wire.types import Layout

COMMON_SIZES = [(224, 224), (640, 480), (1280, 720), (1920, 1080), (4032, 3024)]
MAX_PROBLEMS_SHOWN = 20

console = Console(markup=False, highlight=False, soft_wrap=True)


def check(
    model: Model,
    revision: Annotated[str | None, Option(envvar="CHIASM_REVISION", help=REVISION_HELP)] = None,
    encoder_impl: EncoderImpl = None,
    trust_remote_code: TrustRemoteCode = None,
) -> None:
    """Describe a checkpoint and check that it can be served, without its weights."""
    options = encoder_options(
        model, revision=revision, encoder_impl=encoder_impl, trust_remote_code=trust_remote_code
    )
    checkpoint = Checkpoint(model, revision)
    if is_tuned(checkpoint, options.encoder_impl):
        _check_tuned(checkpoint)
    else:
        _check_generic(checkpoint, options)


def _check_generic(checkpoint: Checkpoint, options: EncoderOptions) -> None:
    """Starts the tower as an encoder does, with made-up values in the checkpoint's tensors."""
    require_engine(allow_untested=True)
    from chiasm.encoder.generic import load_generic_tower

    with TemporaryDirectory(prefix="chiasm-check-") as folder:
        loaded = load_generic_tower(Path(folder), checkpoint, options, real=False)
        family, tower = loaded.described.family, loaded.tower
        ServedModel.load(GatewayOptions(model=checkpoint.name), loaded.described.shared)
        console.print(f"Architecture: {family.name}")
        if tower is None:
            console.print("It takes only text, so it is served without an encoder.")
            return
        headers = checkpoint.headers(checkpoint.shards)
        console.print(f"Tower:        vLLM's, {_size(headers[name] for name in tower.tensors)}")
        for kind, modality in family.profile.media.items():
            limit = f", at most {modality.max_items} in a prompt" if modality.max_items else ""
            rows = f"rows of {tower.widths[kind]}{limit}"
            console.print(f"{kind.capitalize() + ':':14}{modality.marker}, {rows}")
        for kind, problem in family.profile.refused.items():
            console.print(f"{kind.capitalize() + ':':14}refused, as {problem}")
        if not family.profile.kinds_mix:
            console.print("A prompt may hold only one kind of media.")
        if "image" in family.profile.media:
            console.print(_image_costs(family, lambda plan: tower.layout(plan.layout.units[0])))
    console.print("The split passes its proof. Decoders check the language model as they start.")


def _check_tuned(checkpoint: Checkpoint) -> None:
    family, model = load_native(checkpoint), checkpoint.name
    # Load the model as a gateway does, which also checks the tokenizer and the chat template.
    ServedModel.load(GatewayOptions(model=model), checkpoint)
    published = checkpoint.headers(checkpoint.shards)
    headers = {family.vision.current_name(name): header for name, header in published.items()}
    vision = [header for name, header in headers.items() if name in family.vision.tensors]
    language = [header for name, header in headers.items() if name not in family.vision.tensors]
    tower_shards = {header.shard for header in vision}
    download = _size(header for header in headers.values() if header.shard in tower_shards)
    text = family.language

    console.print(f"Family:       {family.name}")
    console.print(f"Placeholder:  {family.chat.placeholder}, id {family.chat.placeholder_id}")
    console.print(
        f"Tower:        {sum(math.prod(h.shape) for h in vision):,} parameters, {_size(vision)}, "
        f"head size {family.vision.head_size}; an encoder downloads {download}"
    )
    console.print(
        f"Decoder:      {text.architecture}, {text.config['num_hidden_layers']} layers, width "
        f"{text.width}, context {text.config.get('max_position_embeddings')}, {_size(language)}"
    )
    console.print(_image_costs(family, lambda plan: plan.layout))

    problems = tensor_problems(family, headers, quantized=bool(quantization_of(checkpoint)))
    if checkpoint.has(INDEX):
        problems += [
            f"misplaced: {name} is not in {shard}, where the index puts it"
            for name, shard in checkpoint.shard_of.items()
            if name not in published or published[name].shard != shard
        ]
    for problem in problems[:MAX_PROBLEMS_SHOWN]:
        console.print(problem)
    if problems:
        raise StartupError(f"{model} does not match its configuration: {len(problems)} problems")
    console.print(f"All {len(headers):,} tensors match the configuration.")


def _image_costs(family: Family, layout_of: Callable[[MediaPlan], Layout]) -> Table:
    table = Table("Image", "Units", "Tokens", "Cache in bfloat16", "Tokens at low detail", box=None)
    for size in COMMON_SIZES:
        layout = layout_of(family.media.plan_image(size))
        cheap = layout_of(family.media.cheapest().plan_image(size))
        cached = sum(family.embedding_spec(unit, "bfloat16").num_bytes for unit in layout.units)
        cells = (len(layout.units), layout.num_rows, _bytes(cached), cheap.num_rows)
        table.add_row(f"{size[0]}x{size[1]}", *map(str, cells))
    return table


def _size(headers: Iterable[TensorHeader]) -> str:
    return _bytes(sum(header.offsets[1] - header.offsets[0] for header in headers))


def _bytes(count: int) -> str:
    return f"{count / 1024**3:.2f} GiB" if count >= 1024**3 else f"{count / 1024**2:.2f} MiB"
