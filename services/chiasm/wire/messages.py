"""Shapes, layouts and embeddings, to and from their messages."""

from collections.abc import Awaitable, Callable, Iterator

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


async def read_tensor(
    first: pb.TensorChunk, expected: TensorSpec, read_next: Callable[[], Awaitable[pb.TensorChunk]]
) -> Embedding:
    """Reads the rest of the embedding that `first` begins."""
    if tensor_spec(first) != expected:
        raise RequestError(f"An embedding arrived as {tensor_spec(first)}, not {expected}.")
    data = memoryview(bytearray(expected.num_bytes))
    chunk, filled = first, 0
    while True:
        piece = chunk.data
        if chunk.unit_key != first.unit_key or not 0 < len(piece) <= len(data) - filled:
            raise RequestError("An embedding's chunks do not add up to its shape.")
        data[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == len(data):
            return Embedding(expected, data)
        chunk = await read_next()
