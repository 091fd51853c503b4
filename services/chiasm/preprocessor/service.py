"""One request's way through a preprocessor: admit, load, plan, encode."""

from chiasm.preprocessor.stages.call import Call, Resources
from chiasm.preprocessor.stages.encode import Encoding, Stream
from chiasm.preprocessor.stages.load import load
from chiasm.preprocessor.stages.plan import plan
from chiasm.runtime.budget import Budget, Lease
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire import messages
from chiasm.wire.types import DTYPE_BYTES
from chiasm.wire.v1 import preprocessor_pb2 as pb


class PreprocessorService:
    def __init__(self, shared: Resources) -> None:
        self._shared = shared
        self._requests = Budget(shared.options.max_media_requests, "max-media-requests")
        self._media_bytes = Budget(shared.options.max_media_bytes, "max-media-bytes")

    async def handle(self, stream: Stream) -> None:
        start = (await stream.read("start")).start
        if start.dtype not in DTYPE_BYTES:
            raise InvalidRequest(f"The dtype must be one of {', '.join(DTYPE_BYTES)}.")
        call, url_bytes = Call(self._shared, start), sum(item.url_bytes for item in start.items)
        self._media_bytes.check(url_bytes)
        with (
            await _admit(self._requests, 1, call),
            await _admit(self._media_bytes, url_bytes, call) as lease,
        ):
            items = await load(call, await stream.read_bytes("url_chunk", url_bytes), stream, lease)
            layouts = map(messages.layout_message, await plan(call, items))
            await stream.write(pb.PrepareResponse(plan=pb.PreparePlan(layouts=layouts)))
            await stream.read("proceed")
            await Encoding(call, items, stream).run()
            await stream.write(pb.PrepareResponse(done=pb.PrepareDone()))


async def _admit(budget: Budget, amount: int, call: Call) -> Lease:
    """Takes from the budget, or refuses if it is full. A call for single units belongs to a request
    that was already admitted, so it waits instead."""
    return await budget.wait_for(amount) if call.asked_for else budget.take(amount)
