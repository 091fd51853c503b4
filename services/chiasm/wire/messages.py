"""Shapes, layouts and embeddings, to and from their messages."""

from collections.abc import Iterator
from itertools import chain

from chiasm.runtime.errors import RequestError
from chiasm.wire.rpc.streams import chunks
from chiasm.wire.types import DTYPE_BYTES, Embedding, Layout, Run, Splice, TensorSpec, UnitShape
from chiasm.wire.v1 import common_pb2 as pb


def splice_message(splice: Splice | None) -> pb.Splice | None:
    if splice is None:
        return None
    fields = splice._asdict()
    fields["runs"] = map(int, chain.from_iterable(splice.runs))
    return pb.Splice(**fields)


def read_splice(message: pb.Splice) -> Splice | None:
    if not (numbers := message.runs[:]):
        return None
    runs = tuple(map(Run, numbers[::3], numbers[1::3], map(bool, numbers[2::3])))
    return Splice(
        runs, message.start, message.length, message.modality, message.width, message.fields
    )


def shape_message(shape: UnitShape) -> pb.UnitShape:
    fields = dict(vars(shape))
    fields["splice"] = splice_message(shape.splice)
    return pb.UnitShape(**fields)


def read_shape(message: pb.UnitShape) -> UnitShape:
    sizes = (message.frames, message.height, message.width, message.num_rows, message.samples)
    splice = read_splice(message.splice) if message.recipe else None
    return UnitShape(*sizes, message.recipe, splice)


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
