"""The Generate call, made directly, with what no gateway would send."""

from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.common_pb2 import TensorChunk
from chiasm.wire.v1.decoder_pb2_grpc import DecoderServiceStub
from tests.support.encoders import describe
from tests.system.staging.conftest import with_layouts

pytestmark = [pytest.mark.engine, with_layouts("one worker")]


@contextmanager
def generate(stack, spans=(), tokens=(5,) * 10, **sampling):
    """Yields a function that sends a step, and the replies."""
    start = pb.GenerateStart(
        token_ids=tokens,
        spans=spans,
        fingerprint=describe(stack.decoder).fingerprint,
        sampling=pb.Sampling(**{"max_tokens": 1, "temperature": 0, "top_logprobs": 0} | sampling),
    )
    requests = SimpleQueue()
    requests.put(pb.GenerateRequest(start=start))
    with grpc.insecure_channel(stack.decoder.address) as channel:
        replies = DecoderServiceStub(channel).Generate(iter(requests.get, None))
        try:
            yield (lambda **step: requests.put(pb.GenerateRequest(**step))), replies
        finally:
            requests.put(None)


def answer(stack, spans, chunks):
    with generate(stack, spans) as (send, replies):
        for reply in replies:
            for key in reply.wanted.unit_keys:
                send(ready=key)
            for chunk in chunks if reply.HasField("missing") else ():
                send(tensor=chunk)
            if reply.HasField("tokens"):
                reply.tokens.ClearField("prefill_seconds")  # it is no part of the answer
                return reply.tokens
    pytest.fail("The call ended without a token.")


def span(offset, rows, key=b"k", **more):
    return pb.Span(unit_key=key, offset=offset, num_rows=rows, inline=True, **more)


def chunk(values, key=b"k", part=slice(None), first=True):
    rows, width = values.shape
    shape = {"num_rows": rows, "width": width, "dtype": values.dtype.name}
    return TensorChunk(unit_key=key, **shape, data=values.tobytes()[part], first=first)


@pytest.mark.parametrize(
    ("spans", "values", "problem"),
    [
        ([span(2, 4)], np.zeros((4, 127), "float32"), "arrived as"),
        ([span(2, 4)], np.zeros((3, 128), "float32"), "arrived as"),
        ([span(2, 4)], np.zeros((4, 128), "float16"), "arrived as"),
        ([span(2, 4)], np.full((4, 128), np.nan, "float32"), "not finite"),
        ([span(8, 4)], None, "lie in the prompt"),
        ([span(0, 4), span(3, 4)], None, "without overlap"),
        ([span(0, 4), span(5, 3)], None, "differ in length"),
        ([span(0, 4), span(5, 4, grid_rows=2, grid_columns=2)], None, "or grid"),
        ([span(0, 4, grid_rows=2, grid_columns=3)], None, "does not hold"),
    ],
)
def test_an_unsound_span_never_reaches_the_engine(stack, spans, values, problem):
    with pytest.raises(grpc.RpcError, match=problem):
        answer(stack, spans, [] if values is None else [chunk(values)])


def test_a_tensor_may_come_in_pieces_and_begin_again(stack):
    values, other = np.random.default_rng(0).standard_normal((2, 4, 128), "float32")
    whole = answer(stack, [span(2, 4, b"a")], [chunk(values, b"a")])
    cut_off = chunk(other, b"b", slice(1500))
    halves = [chunk(values, b"b", slice(999)), chunk(values, b"b", slice(999, None), first=False)]
    assert answer(stack, [span(2, 4, b"b")], [cut_off, *halves]) == whole
    assert answer(stack, [span(2, 4, b"c")], [chunk(other, b"c")]) != whole


@pytest.mark.parametrize("tag", ["{", '{"format": {"type": "of a later release"}}'])
def test_a_grammar_that_cannot_be_read_is_refused(stack, tag):
    with generate(stack, structural_tag=tag) as (_, replies), pytest.raises(grpc.RpcError) as error:
        next(replies)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
