"""Copies between the host and a device. On a GPU none of them holds up the tower."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies on the current stream. The tensor is pinned first, since a copy from unpinned memory
    may wait for the stream's earlier work."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Copier:
    """Plain copies, for a CPU, where there is no computation to overlap them with."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [to_device(tensor, self._device) for tensor in tensors]

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Returns a function, callable from any thread, that waits for the host's copies. They
        share no memory with the batch, so that none keeps it alive."""
        return lambda: [tensor.to("cpu", copy=True) for tensor in tensors]


class CudaCopier(Copier):
    """A stream for each direction, so that one batch is copied while another is computed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with torch.cuda.stream(self._up):
            uploaded = super().upload(tensors)
        compute = torch.cuda.current_stream(self._device)
        compute.wait_stream(self._up)
        for tensor in uploaded:
            tensor.record_stream(compute)  # or the next upload could reuse its memory too soon
        return uploaded

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            pinned = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        for tensor in tensors:
            tensor.record_stream(self._down)
        # A blocking event lets the waiting thread sleep; the default kind spins on a core.
        arrived = self._down.record_event(torch.cuda.Event(blocking=True))
        unpin = super().download(pinned)

        def wait() -> list[Tensor]:
            arrived.synchronize()
            # Copy out, since torch never frees pinned memory and embeddings live long.
            return unpin()

        return wait
