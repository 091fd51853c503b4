"""The tower as the service uses it: bytes in, checked embeddings out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from chiasm.encoder import metrics
from chiasm.encoder.kernels import Kernels, pick_kernels
from chiasm.encoder.settings import EncoderOptions
from chiasm.encoder.weights import read_vision_tensors
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import NativeFamily
from chiasm.models.native.layers.attention import KERNELS
from chiasm.models.native.layers.batches import Fault, Runner, start_batch
from chiasm.models.native.layers.runner import TowerRunner, auto_dtype
from chiasm.runtime.errors import RequestError, StartupError
from chiasm.runtime.host import nvidia
from chiasm.wire.types import Embedding, TensorSpec, UnitShape

log = logging.getLogger(__name__)

# Waits for a batch. Each unit has its own result, so that one bad unit fails no other.
Pending: TypeAlias = Callable[[], list[Embedding | RequestError]]


@dataclass(frozen=True)
class Unit:
    shape: UnitShape
    pixels: memoryview


class EncoderModel:
    def __init__(self, runner: Runner, kernels: Kernels | None = None) -> None:
        self.runner, self.kernels = runner, kernels
        self.dtype = str(runner.dtype).removeprefix("torch.")
        self.device = runner.device.type
        self.on_gpu = self.device == "cuda"

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, family: NativeFamily, options: EncoderOptions
    ) -> "EncoderModel":
        device, dtype = take_device(options)
        kernels = pick_kernels(family, options, device, dtype)
        metrics.KERNEL.labels(kernels.attention).set(1)
        log.info(
            "loading the tower on %s in %s, with %s attention", device, dtype, kernels.attention
        )
        tensors = read_vision_tensors(checkpoint, family, device, dtype)
        runner = TowerRunner(family.vision, tensors, KERNELS[kernels.attention], kernels.steps)
        return cls(runner, kernels)

    def warm_up(self, shapes: Sequence[UnitShape]) -> None:
        """Runs a full batch, so that kernels load and memory is taken before any request."""
        black = {shape: Unit(shape, memoryview(bytearray(shape.num_bytes))) for shape in {*shapes}}
        for result in self.start([black[shape] for shape in shapes])():
            if isinstance(result, RequestError):
                raise StartupError(f"the tower failed on a black test image: {result}")

    def start(self, units: Sequence[Unit]) -> Pending:
        """On a GPU this only queues the work. Any thread may wait for it."""
        pixels = [torch.frombuffer(unit.pixels, dtype=torch.uint8) for unit in units]
        shapes = [unit.shape for unit in units]
        wait = start_batch(self.runner, shapes, pixels, metrics.BATCH_SPLITS.inc)
        return lambda: [self._result(output) for output in wait()]

    def _result(self, output: torch.Tensor | Fault) -> Embedding | RequestError:
        if output is Fault.OUT_OF_MEMORY:
            return RequestError("The encoder has too little device memory for this item.")
        if output is Fault.RAISED:
            return RequestError("The tower failed on this item; see the encoder's log.")
        if output is Fault.NOT_FINITE:
            return RequestError(
                f"The tower's output for this item is not finite in {self.dtype}.",
                code="non_finite_embedding",
            )
        data = output.view(torch.uint8).flatten().numpy().data
        return Embedding(TensorSpec(output.shape[0], output.shape[1], self.dtype), data)


def take_device(options: EncoderOptions) -> tuple[torch.device, torch.dtype]:
    """Makes the encoder's device this thread's, within the limits that the options set."""
    device, dtype = device_and_dtype(options)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if options.encoder_gpu_memory_fraction:
            torch.cuda.set_per_process_memory_fraction(options.encoder_gpu_memory_fraction)
    # Only if need be, since this is slower than `use_threads`.
    if options.encoder_threads and options.encoder_threads != torch.get_num_threads():
        torch.set_num_threads(options.encoder_threads)
    return device, dtype


def device_and_dtype(options: EncoderOptions) -> tuple[torch.device, torch.dtype]:
    device = _pick_device(options.encoder_device)
    best = auto_dtype(device)
    if options.dtype == "bfloat16" and best == "float16":
        log.warning("this GPU only emulates bfloat16; give every pool --dtype float16")
    return device, getattr(torch, best if options.dtype == "auto" else options.dtype)


def _pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and torch.version.cuda and nvidia.why_a_gpu_is_meant():
            raise nvidia.no_gpu("--encoder-device", "auto")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"cannot use --encoder-device {name}: {reason}") from None
