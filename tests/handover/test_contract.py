"""The Generate call, as a program of someone else's would make it."""

from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from chiasm.v1 import decoder_pb2 as pb
from chiasm.v1.common_pb2 import TensorChunk
from chiasm.v1.decoder_pb2_grpc import DecoderServiceStub
from tests.handover.conftest import ROWS, with_layouts
from tests.support.encoders import describe

pytestmark = [pytest.mark.engine, with_layouts("one worker")]

both_exchanges = pytest.mark.parametrize("on_demand", [False, True], ids=["released", "on demand"])


@contextmanager
def generate(stack, spans, on_demand, num_tokens=10):
    """Yields a function that sends a step, and the replies."""
    start = pb.GenerateStart(
        token_ids=[5] * num_tokens,
        spans=spans,
        fingerprint=describe(stack.decoder).fingerprint,
        sampling=pb.Sampling(max_tokens=1, temperature=0, top_logprobs=0),
        on_demand=on_demand,
    )
    requests = SimpleQueue()
    requests.put(pb.GenerateRequest(start=start))
    with grpc.insecure_channel(stack.decoder.address) as channel:
        replies = DecoderServiceStub(channel).Generate(iter(requests.get, None))
        try:
            yield (lambda **step: requests.put(pb.GenerateRequest(**step))), replies
        finally:
            requests.put(None)


def answer(stack, spans, chunks, on_demand, **options):
    with generate(stack, spans, on_demand, **options) as (send, replies):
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


@both_exchanges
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
def test_an_unsound_span_never_reaches_the_engine(stack, spans, values, problem, on_demand):
    with pytest.raises(grpc.RpcError, match=problem):
        answer(stack, spans, [] if values is None else [chunk(values)], on_demand)


def test_both_exchanges_give_one_answer_and_a_tensor_may_begin_again(stack):
    values, other = np.random.default_rng(0).standard_normal((2, 4, 128), "float32")

    def halves(key, first):
        return [chunk(values, key, slice(999), first), chunk(values, key, slice(999, None), False)]

    released = answer(stack, [span(2, 4, b"a")], halves(b"a", first=False), False)
    cut_off = chunk(other, b"b", slice(1500))
    assert answer(stack, [span(2, 4, b"b")], [cut_off, *halves(b"b", True)], True) == released
    assert answer(stack, [span(2, 4, b"c")], [chunk(other, b"c")], True) != released


def test_the_released_exchange_is_refused_where_it_was(stack):
    spans = [span(ROWS * index, ROWS, b"%d" % index) for index in range(2)]
    with pytest.raises(grpc.RpcError, match="--max-embedding-bytes") as error:
        answer(stack, spans, [], False, num_tokens=200)
    assert error.value.code() == grpc.StatusCode.OUT_OF_RANGE
    with generate(stack, spans[:1], False, num_tokens=200) as (_, first):
        assert next(first).HasField("missing")
        with pytest.raises(grpc.RpcError, match="--max-embedding-bytes") as error:
            answer(stack, spans[1:], [], False, num_tokens=200)
        assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
