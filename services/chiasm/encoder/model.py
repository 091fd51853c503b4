"""The tower as the service uses it: bytes in, checked embeddings out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TypeAlias

import torch

from chiasm.encoder import metrics
from chiasm.encoder.settings import EncoderOptions
from chiasm.encoder.weights import read_vision_tensors
from chiasm.errors import RequestError, StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import Family
from chiasm.models.layers.attention import KERNELS, choose_kernel
from chiasm.models.layers.runner import TowerRunner, auto_dtype
from chiasm.units import Embedding, TensorSpec, UnitShape

log = logging.getLogger(__name__)

# Waits for a batch. Each unit has its own result, so that one bad unit fails no other.
Pending: TypeAlias = Callable[[], list[Embedding | RequestError]]


@dataclass(frozen=True)
class Unit:
    shape: UnitShape
    pixels: memoryview


class EncoderModel:
    def __init__(self, runner: TowerRunner) -> None:
        self._runner = runner
        self.dtype = str(runner.dtype).removeprefix("torch.")
        self.device = runner.device.type
        self.on_gpu = self.device == "cuda"

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, family: Family, options: EncoderOptions
    ) -> "EncoderModel":
        device = _pick_device(options.encoder_device)
        dtype = getattr(torch, auto_dtype(device) if options.dtype == "auto" else options.dtype)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            if options.encoder_gpu_memory_fraction:
                torch.cuda.set_per_process_memory_fraction(options.encoder_gpu_memory_fraction)
        if options.encoder_threads:
            torch.set_num_threads(options.encoder_threads)
        candidates = {name: KERNELS[name] for name in _kernel_order(options, device)}
        kernel = choose_kernel(candidates, family.vision.head_size, device, dtype)
        metrics.KERNEL.labels(kernel).set(1)
        log.info("loading the tower on %s in %s, with %s attention", device, dtype, kernel)
        tensors = read_vision_tensors(checkpoint, family, device, dtype)
        return cls(TowerRunner(family.vision, tensors, KERNELS[kernel]))

    def warm_up(self, shape: UnitShape, count: int) -> None:
        """Runs a full batch, so that kernels load and memory is taken before any request."""
        for result in self.start([Unit(shape, memoryview(bytearray(shape.num_bytes)))] * count)():
            if isinstance(result, RequestError):
                raise StartupError(f"the tower failed on a black test image: {result}")

    def start(self, units: Sequence[Unit]) -> Pending:
        """On a GPU this only queues the work. Any thread may wait for it."""
        try:
            return self._start(units)
        except torch.OutOfMemoryError:
            pass  # go on outside the handler, whose traceback keeps the batch's tensors alive
        if len(units) == 1:
            return lambda: [
                RequestError("The encoder has too little device memory for this image.")
            ]
        metrics.BATCH_SPLITS.inc()
        half = len(units) // 2
        first, second = self.start(units[:half]), self.start(units[half:])
        return lambda: first() + second()

    def _start(self, units: Sequence[Unit]) -> Pending:
        pixels = [torch.frombuffer(unit.pixels, dtype=torch.uint8) for unit in units]
        outputs = self._runner([unit.shape for unit in units], pixels)
        checks = torch.stack([output.isfinite().all() for output in outputs])
        download = self._runner.copier.download([checks, *outputs])

        def wait() -> list[Embedding | RequestError]:
            finite, *embeddings = download()
            return [
                self._as_bytes(embedding) if is_finite else self._overflow()
                for embedding, is_finite in zip(embeddings, finite.tolist(), strict=True)
            ]

        return wait

    def _as_bytes(self, output: torch.Tensor) -> Embedding:
        data = output.view(torch.uint8).flatten().numpy().data
        return Embedding(TensorSpec(output.shape[0], output.shape[1], self.dtype), data)

    def _overflow(self) -> RequestError:
        return RequestError(
            f"The tower's output for this image is not finite in {self.dtype}.",
            code="non_finite_embedding",
        )


def _pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"cannot use --encoder-device {name}: {reason}") from None


def _kernel_order(options: EncoderOptions, device: torch.device) -> list[str]:
    order = [] if options.attention_kernel == "auto" else [str(options.attention_kernel)]
    if device.type == "cuda":
        order += ["flash-attn"] * bool(find_spec("flash_attn")) + ["torch-varlen"]
    return [*order, "sdpa"]
