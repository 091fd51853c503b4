"""Embeddings that the cache could not carry, on their way through the gateway."""

from dataclasses import dataclass

from chiasm.runtime.budget import Lease
from chiasm.wire import messages
from chiasm.wire.v1.common_pb2 import TensorChunk


@dataclass
class _Tensor:
    counter: messages.ChunkCounter
    chunks: list[TensorChunk] | None  # None if there was no room to keep them


class InlineEmbeddings:
    """Buffers one request's embeddings until the decoder asks for them, if memory is to spare.

    One that was not kept is encoded again and streamed through, so no request fails for lack of
    room.
    """

    def __init__(self, held_bytes: Lease) -> None:
        self._held_bytes = held_bytes
        self._tensors: dict[bytes, _Tensor] = {}

    def add(self, chunk: TensorChunk) -> bool:
        """Takes in a chunk, and returns whether it was its embedding's last."""
        if chunk.first:
            self._drop(chunk.unit_key)
            spec = messages.tensor_spec(chunk)
            keep = self._held_bytes.grow_if_spare(spec.num_bytes)
            self._tensors[chunk.unit_key] = _Tensor(
                messages.ChunkCounter(spec), [] if keep else None
            )
        tensor = self._tensors[chunk.unit_key]
        tensor.counter.add(chunk)
        if tensor.chunks is not None:
            tensor.chunks.append(chunk)
        return tensor.counter.is_whole

    def get(self, key: bytes) -> list[TensorChunk] | None:
        """The embedding's chunks, if it is whole and was kept."""
        tensor = self._tensors.get(key)
        return tensor.chunks if tensor and tensor.counter.is_whole else None

    def __contains__(self, key: bytes) -> bool:
        """Whether the embedding arrived inline and is still tracked, even if it was not kept."""
        return key in self._tensors

    def release(self, key: bytes) -> None:
        if self.get(key):
            self._drop(key)

    def release_all(self) -> None:
        for key in list(self._tensors):
            self.release(key)

    def _drop(self, key: bytes) -> None:
        if (tensor := self._tensors.pop(key, None)) and tensor.chunks is not None:
            self._held_bytes.shrink(tensor.counter.spec.num_bytes)
