"""`chiasm check`: what a checkpoint is and whether it is whole, without reading its weights."""

import math
from collections.abc import Iterable
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Option

from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.checkpoint.files import INDEX, Checkpoint, TensorHeader
from chiasm.models.checkpoint.quantization import quantization_of
from chiasm.models.family import Family
from chiasm.models.tensor_check import tensor_problems
from chiasm.runtime.errors import StartupError
from chiasm.tools.options import REVISION_HELP, Model
from chiasm.wire.types import TensorSpec

COMMON_SIZES = [(224, 224), (640, 480), (1280, 720), (1920, 1080), (4032, 3024)]
MAX_PROBLEMS_SHOWN = 20

console = Console(markup=False, highlight=False, soft_wrap=True)


def check(
    model: Model,
    revision: Annotated[str | None, Option(envvar="CHIASM_REVISION", help=REVISION_HELP)] = None,
) -> None:
    """Describe a checkpoint and check every tensor's name and shape, without its weights."""
    # Load the model as a gateway does, which also checks the tokenizer and the chat template.
    family = ServedModel.load(GatewayOptions(model=model, revision=revision)).family
    checkpoint = Checkpoint(model, revision)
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
    console.print(_image_costs(family))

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


def _image_costs(family: Family) -> Table:
    table = Table("Image", "Units", "Tokens", "Cache in bfloat16", "Tokens at low detail", box=None)
    for size in COMMON_SIZES:
        layout = family.media.plan_image(size).layout
        cheap = family.media.cheapest().plan_image(size).layout
        cached = TensorSpec(layout.num_rows, family.embedding_width, "bfloat16").num_bytes
        cells = (len(layout.units), layout.num_rows, _bytes(cached), cheap.num_rows)
        table.add_row(f"{size[0]}x{size[1]}", *map(str, cells))
    return table


def _size(headers: Iterable[TensorHeader]) -> str:
    return _bytes(sum(header.offsets[1] - header.offsets[0] for header in headers))


def _bytes(count: int) -> str:
    return f"{count / 1024**3:.2f} GiB" if count >= 1024**3 else f"{count / 1024**2:.2f} MiB"
