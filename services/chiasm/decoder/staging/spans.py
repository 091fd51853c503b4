"""A prompt's spans, checked. vLLM trusts them: a wrong shape kills the engine."""

from dataclasses import dataclass

from chiasm.models.family import Family
from chiasm.runtime.errors import InvalidRequest, Unavailable
from chiasm.wire.types import Grid, TensorSpec
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.peer_pb2 import DescribeResponse


@dataclass(frozen=True)
class PromptUnit:
    """A distinct unit of a prompt."""

    key: bytes
    name: str  # in the engine and in the staging area
    spec: TensorSpec
    inline: bool  # the gateway holds it, so the cache is not asked
    encoding: bool  # it was with an encoder when the call began


def span_grid(span: pb.Span) -> Grid:
    if span.grid_rows or span.grid_columns:
        return Grid(span.grid_rows, span.grid_columns)
    return Grid(1, span.num_rows)


def span_name(span: pb.Span) -> str:
    """The span's identifier in vLLM's prefix cache. It includes the grid, which changes the span's
    positions, and so the length: vLLM gives no answer if a known identifier comes with another
    length."""
    rows, columns = span_grid(span)
    return f"{span.unit_key.hex()}-{rows}x{columns}"


def checked_units(
    start: pb.GenerateStart, family: Family, decoder: DescribeResponse
) -> list[PromptUnit]:
    if start.spans and start.fingerprint != decoder.fingerprint:
        raise Unavailable("This decoder has another fingerprint.", code="fingerprint_mismatch")
    units: dict[bytes, PromptUnit] = {}
    free_from, max_rows = 0, family.media.max_unit_rows
    for span in start.spans:
        rows, columns = span_grid(span)
        if not 0 < span.num_rows <= max_rows:
            raise InvalidRequest(f"This model has no unit of {span.num_rows} rows.")
        if rows * columns != span.num_rows:
            raise InvalidRequest(f"A grid of {rows} x {columns} does not hold {span.num_rows}.")
        if not free_from <= span.offset <= len(start.token_ids) - span.num_rows:
            raise InvalidRequest("Spans must lie in the prompt, in order, without overlap.")
        spec = TensorSpec(span.num_rows, family.embedding_width, decoder.dtype)
        unit = PromptUnit(span.unit_key, span_name(span), spec, span.inline, span.encoding)
        if units.setdefault(unit.key, unit).name != unit.name:
            raise InvalidRequest("Two spans with one key differ in length or grid.")
        free_from = span.offset + span.num_rows
    return list(units.values())
