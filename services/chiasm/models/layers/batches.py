"""One batch's way through a tower and back to the host. A bad unit fails no other."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from chiasm.models.layers.runner import TowerRunner
from chiasm.units import UnitShape


class Fault(Enum):
    OUT_OF_MEMORY = auto()
    NOT_FINITE = auto()


def start_batch(
    runner: TowerRunner,
    units: Sequence[UnitShape],
    pixels: Sequence[Tensor],
    note_split: Callable[[], None],
) -> Callable[[], list[Tensor | Fault]]:
    """Starts a batch, and returns a function that waits for its results from any thread. On a GPU
    this only queues the work. A batch that does not fit in the device's memory is halved."""
    try:
        return _start(runner, units, pixels)
    except torch.OutOfMemoryError:
        pass  # go on outside the handler, whose traceback keeps the batch's tensors alive
    if len(units) == 1:
        return lambda: [Fault.OUT_OF_MEMORY]
    note_split()
    half = len(units) // 2
    first = start_batch(runner, units[:half], pixels[:half], note_split)
    second = start_batch(runner, units[half:], pixels[half:], note_split)
    return lambda: first() + second()


def _start(
    runner: TowerRunner, units: Sequence[UnitShape], pixels: Sequence[Tensor]
) -> Callable[[], list[Tensor | Fault]]:
    outputs = runner(units, pixels)
    checks = torch.stack([output.isfinite().all() for output in outputs])
    download = runner.copier.download([checks, *outputs])

    def wait() -> list[Tensor | Fault]:
        finite, *embeddings = download()
        return [
            embedding if is_finite else Fault.NOT_FINITE
            for embedding, is_finite in zip(embeddings, finite.tolist(), strict=True)
        ]

    return wait
