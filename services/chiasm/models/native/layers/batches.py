"""One batch's way through a tower and back to the host. A bad unit fails no other."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Protocol

import torch
from torch import Tensor

from chiasm.models.native.layers.copies import Copier
from chiasm.wire.types import UnitShape

log = logging.getLogger(__name__)


class Runner(Protocol):
    """A tower on a device: units' bytes in, their embeddings out."""

    device: torch.device
    dtype: torch.dtype
    copier: Copier

    def __call__(self, units: Sequence[UnitShape], pixels: Sequence[Tensor]) -> list[Tensor]: ...


class Fault(Enum):
    OUT_OF_MEMORY = auto()
    NOT_FINITE = auto()
    RAISED = auto()


def start_batch(
    runner: Runner,
    units: Sequence[UnitShape],
    pixels: Sequence[Tensor],
    note_split: Callable[[], None],
) -> Callable[[], list[Tensor | Fault]]:
    """Starts a batch, and returns a function that waits for its results from any thread. On a GPU
    this only queues the work. A batch that fails is halved, unless it has broken the device."""
    try:
        return _start(runner, units, pixels)
    except torch.OutOfMemoryError:
        fault = Fault.OUT_OF_MEMORY
    except Exception:
        torch.ones(1, device=runner.device).item()  # a broken GPU raises again
        fault = Fault.RAISED
        if len(units) == 1:
            log.exception("the tower failed on a unit of %s", replace(units[0], splice=None))
    # Go on outside the handlers, whose tracebacks keep the batch's tensors alive.
    if len(units) == 1:
        return lambda: [fault]
    note_split()
    half = len(units) // 2
    first = start_batch(runner, units[:half], pixels[:half], note_split)
    second = start_batch(runner, units[half:], pixels[half:], note_split)
    return lambda: first() + second()


def _start(
    runner: Runner, units: Sequence[UnitShape], pixels: Sequence[Tensor]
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
