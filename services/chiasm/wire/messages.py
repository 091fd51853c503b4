"""Shapes, layouts and embeddings, to and from their messages."""

from collections.abc import Iterator

from chiasm.runtime.errors import RequestError
from chiasm.wire.rpc.streams import chunks
from chiasm.wire.types import DTYPE_BYTES, Embedding, Layout, TensorSpec, UnitShape
from chiasm.wire.v1 import common_pb2 as pb


def shape_message(shape: UnitShape) -> pb.UnitShape:
    return pb.UnitShape(
        frames=shape.frames, height=shape.height, width=shape.width, num_rows=shape.num_rows
    )


def read_shape(message: pb.UnitShape) -> UnitShape:
    return UnitShape(message.frames, message.height, message.width, message.num_rows)


def layout_message(layout: Layout) -> pb.Layout:
    return pb.Layout(
        texts=layout.texts, units=map(shape_message, layout.units), file_text=layout.file_text
    )


def read_layout(message: pb.Layout) -> Layout:
    units = tuple(map(read_shape, message.units))
    return Layout(tuple(message.texts), units, file_text=message.file_text)


def tensor_chunks(key: bytes, embedding: Embedding) -> Iterator[pb.TensorChunk]:
    spec = embedding.spec
    for index, data in enumerate(chunks(embedding.data)):
        yield pb.TensorChunk(
            unit_key=key,
            num_rows=spec.num_rows,
            width=spec.width,
            dtype=spec.dtype,
            data=data,
            first=index == 0,
        )


def tensor_spec(chunk: pb.TensorChunk) -> TensorSpec:
    if chunk.dtype not in DTYPE_BYTES:
        raise RequestError(f"An embedding arrived with the unknown dtype {chunk.dtype!r}.")
    return TensorSpec(chunk.num_rows, chunk.width, chunk.dtype)


class ChunkCounter:
    """Follows one embedding's chunks as they arrive, and checks them against its shape."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self._num_bytes = 0

    def add(self, chunk: pb.TensorChunk) -> tuple[int, bytes]:
        """Returns the chunk's offset in the embedding, and its data."""
        if tensor_spec(chunk) != self.spec:
            raise RequestError(f"An embedding arrived as {tensor_spec(chunk)}, not {self.spec}.")
        offset, data = self._num_bytes, chunk.data
        if not 0 < len(data) <= self.spec.num_bytes - offset:
            raise RequestError("An embedding's chunks do not add up to its shape.")
        self._num_bytes += len(data)
        return offset, data

    @property
    def is_whole(self) -> bool:
        return self._num_bytes == self.spec.num_bytes
