"""A real encoder, through its gRPC contract."""

import os

import grpc
import psutil
import pytest

from chiasm.wire.v1 import encoder_pb2 as pb
from chiasm.wire.v1.common_pb2 import UnitShape
from chiasm.wire.v1.encoder_pb2_grpc import EncoderServiceStub
from chiasm.wire.v1.peer_pb2 import DescribeRequest
from chiasm.wire.v1.peer_pb2_grpc import PeerServiceStub
from tests.support.processes import Service, wait_until

SHAPE = UnitShape(frames=1, height=280, width=280, num_rows=100)
PIXELS = pb.EncodeRequest(pixel_chunk=bytes(range(240)) * 980)
ENCODED = "chiasm_encoded_units_total"


@pytest.fixture(scope="module")
def encoder(tiny):
    """With no Redis, and room for two of these units."""
    with Service("encoder", tiny("kimi-vl"), max_queued_bytes=600_000) as service:
        yield service.wait_ready()


@pytest.fixture
async def begin(encoder):
    async with grpc.aio.insecure_channel(encoder.address) as channel:
        fingerprint = (await PeerServiceStub(channel).Describe(DescribeRequest())).fingerprint

        async def start(key, **fields):
            call = EncoderServiceStub(channel).Encode()
            fields = {"fingerprint": fingerprint, "unit_key": key, "shape": SHAPE} | fields
            await call.write(pb.EncodeRequest(start=pb.EncodeStart(**fields)))
            return call

        yield start
    wait_until(lambda: encoder.metric("chiasm_budget_used") == 0)


async def lead_and_join(encoder, begin):
    key = os.urandom(32)
    leader = await begin(key)
    assert (await leader.read()).HasField("pixels_wanted")
    with encoder.growth("chiasm_joined_units_total") as joined:
        follower = await begin(key)
        wait_until(lambda: joined() == 1)
    return leader, follower


async def test_a_second_caller_shares_the_work_and_sends_no_pixels(encoder, begin):
    with encoder.growth(ENCODED) as encoded:
        leader, follower = await lead_and_join(encoder, begin)
        await leader.write(PIXELS)
        tensor = (await leader.read()).tensor
        assert (await follower.read()).tensor == tensor
        assert (len(tensor.data), encoded()) == (100 * 128 * 4, 1)


@pytest.mark.parametrize("after_its_upload", [False, True])
async def test_the_others_finish_when_the_first_caller_leaves(encoder, begin, after_its_upload):
    leader, follower = await lead_and_join(encoder, begin)
    if after_its_upload:
        await leader.write(PIXELS)
    leader.cancel()
    if (reply := await follower.read()).HasField("pixels_wanted"):
        await follower.write(PIXELS)
        reply = await follower.read()
    assert reply.tensor.num_rows == 100


async def test_a_full_queue_refuses_new_units_but_not_joins(encoder, begin):
    # The second leader fills the queue before its follower joins.
    admitted = [await lead_and_join(encoder, begin) for _ in range(2)]
    with pytest.raises(grpc.aio.AioRpcError, match="RESOURCE_EXHAUSTED"):
        await (await begin(b"third")).read()
    for leader, follower in admitted:
        await leader.write(PIXELS)
        assert (await leader.read()).tensor.num_rows == 100
        assert (await follower.read()).tensor.num_rows == 100
    assert (await (await begin(b"third")).read()).HasField("pixels_wanted")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"fingerprint": "other"}, "another fingerprint"),
        ({"shape": UnitShape(frames=1, height=28, width=29, num_rows=2)}, "no unit of"),
        ({"shape": UnitShape(frames=1, height=28, width=28, num_rows=2)}, "no unit of"),
    ],
)
async def test_work_for_another_model_is_refused(begin, fields, problem):
    with pytest.raises(grpc.aio.AioRpcError, match=problem):
        await (await begin(b"key", **fields)).read()


async def test_memory_does_not_grow_with_each_new_size_of_image(encoder, begin):
    async def resident_after(row_counts):
        for num_rows in row_counts:
            shape = UnitShape(frames=1, height=28, width=28 * num_rows, num_rows=num_rows)
            call = await begin(os.urandom(32), shape=shape)
            await call.read()
            await call.write(pb.EncodeRequest(pixel_chunk=bytes(num_rows * 28 * 28 * 3)))
            assert (await call.read()).tensor.num_rows == num_rows
        return psutil.Process(encoder.process.pid).memory_info().rss

    before = await resident_after(range(150, 130, -1))
    after = await resident_after(range(130, 0, -1))
    assert after - before < 40 * 2**20
