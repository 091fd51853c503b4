"""Keeps a real encoder from finishing a unit."""

from contextlib import contextmanager
from queue import SimpleQueue

import grpc

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.registry import load_family
from chiasm.preprocessor.workers.jobs import DecodeJob, DecodeOptions
from chiasm.wire.messages import shape_message
from chiasm.wire.v1.encoder_pb2 import EncodeRequest, EncodeStart
from chiasm.wire.v1.encoder_pb2_grpc import EncoderServiceStub
from chiasm.wire.v1.peer_pb2 import DescribeRequest
from chiasm.wire.v1.peer_pb2_grpc import PeerServiceStub
from tests.support.photos import file_of


def describe(service):
    with grpc.insecure_channel(service.address) as channel:
        return PeerServiceStub(channel).Describe(DescribeRequest())


@contextmanager
def pixels_withheld(encoder, key, shape):
    """Begins a unit and never sends its pixels. That takes its room in the encoder, and other
    callers with its key wait until the end of the block, or for 30 seconds."""
    start = EncodeStart(fingerprint=describe(encoder).fingerprint, unit_key=key, shape=shape)
    with grpc.insecure_channel(encoder.address) as channel:
        requests = SimpleQueue()
        requests.put(EncodeRequest(start=start))
        call = EncoderServiceStub(channel).Encode(iter(requests.get, None))
        try:
            assert next(call).HasField("pixels_wanted")
            yield
        finally:
            call.cancel()
            requests.put(None)


def held_back(encoder, model, image):
    """A block in which this image, at low detail, is not encoded."""
    rules = load_family(Checkpoint(str(model))).media.cheapest()
    layout = rules.plan_image(image.size).layout
    cut = DecodeJob(DecodeOptions("image", rules, 10**9), layout, describe(encoder).fingerprint, "")
    ((key, _),) = cut(file_of(image))
    return pixels_withheld(encoder, key, shape_message(layout.units[0]))
