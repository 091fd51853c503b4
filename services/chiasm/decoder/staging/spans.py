"""A prompt's spans, checked. vLLM trusts them: a wrong shape kills the engine."""

from dataclasses import dataclass

from chiasm.models.family import Family, NativeFamily
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import InvalidRequest, Unavailable
from chiasm.wire.messages import read_splice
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


def span_name(span: pb.Span, spec: TensorSpec) -> str:
    """The span's identifier in vLLM's prefix cache. It covers the grid or the splice, which change
    the span's positions, and the shape: vLLM gives no answer if a known identifier comes with
    another length."""
    places = digest(str(span_grid(span)), span.splice.SerializeToString()).hex()[:16]
    return f"{span.unit_key.hex()}-{places}-{spec.num_rows}x{spec.width}"


def span_shape(name: str) -> tuple[int, int]:
    """The rows and the width of the embedding that has this name."""
    rows, _, width = name.rpartition("-")[2].partition("x")
    return int(rows), int(width)


def checked_units(
    start: pb.GenerateStart, family: Family, decoder: DescribeResponse
) -> dict[bytes, PromptUnit]:
    """The prompt's distinct units, by key."""
    if start.spans and start.fingerprint != decoder.fingerprint:
        raise Unavailable("This decoder has another fingerprint.", code="fingerprint_mismatch")
    units: dict[bytes, PromptUnit] = {}
    free_from = 0
    for span in start.spans:
        num_tokens, width = _checked_size(span, family)
        if not free_from <= span.offset <= len(start.token_ids) - num_tokens:
            raise InvalidRequest("Spans must lie in the prompt, in order, without overlap.")
        spec = TensorSpec(span.num_rows, width, decoder.dtype)
        unit = PromptUnit(span.unit_key, span_name(span, spec), spec, span.inline, span.encoding)
        if units.setdefault(unit.key, unit).name != unit.name:
            raise InvalidRequest("Two spans with one key differ in length or grid.")
        free_from = span.offset + num_tokens
    return units


def _checked_size(span: pb.Span, family: Family) -> tuple[int, int]:
    """The span's number of tokens, and the width of its rows."""
    if isinstance(family, NativeFamily):
        rows, columns = span_grid(span)
        if not 0 < span.num_rows <= family.media.max_unit_rows or span.HasField("splice"):
            raise InvalidRequest(f"This model has no unit of {span.num_rows} rows.")
        if rows * columns != span.num_rows:
            raise InvalidRequest(f"A grid of {rows} x {columns} does not hold {span.num_rows}.")
        return span.num_rows, family.embedding_width
    splice = read_splice(span.splice)
    if not (
        splice and family.takes_media and 0 < span.num_rows == splice.num_rows and splice.width
    ):
        raise InvalidRequest("This model's spans need the splices that its encoders give.")
    return splice.num_tokens, splice.width
