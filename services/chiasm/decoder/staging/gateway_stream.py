"""The decoder's side of what a Generate call says about units: wanted, ready, missing, tensor."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from chiasm.decoder.staging.area import Slot, StagingArea
from chiasm.decoder.staging.shared_memory import SharedTensor
from chiasm.decoder.staging.spans import PromptUnit
from chiasm.runtime.concurrency import BatchQueue, gather
from chiasm.runtime.errors import InvalidRequest, UpstreamUnavailable
from chiasm.wire import messages
from chiasm.wire.rpc.streams import ServerStream
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.common_pb2 import TensorChunk

Stream: TypeAlias = ServerStream[pb.GenerateRequest, pb.GenerateResponse]


@dataclass(eq=False)
class _Incoming:
    tensor: SharedTensor
    counter: messages.ChunkCounter | None = None  # None until the first chunk
    whole: asyncio.Future[None] = field(default_factory=asyncio.Future)


class GatewayStream:
    """One Generate call, on which the decoder asks the gateway for the embeddings it lacks."""

    def __init__(
        self, stream: Stream, area: StagingArea, num_choices: int, timeout_s: float
    ) -> None:
        self._num_choices = num_choices
        self._stream = stream
        self._area = area
        self._timeout_s = timeout_s
        self._wanted, self._missing = BatchQueue[bytes](), BatchQueue[bytes]()
        self._ready: dict[bytes, asyncio.Future[None]] = {}
        self._incoming: dict[bytes, _Incoming] = {}
        self._last_heard = 0.0
        self._transfer: asyncio.Future[pb.Transfer] | None = None
        self.stopped_choices: set[int] = set()

    async def run(self) -> None:
        """Sends `wanted` and `missing` and reads the gateway's replies, until it is cancelled."""
        await gather([self._send_wanted(), self._send_missing(), self._listen()])

    async def get_transfer(self) -> pb.Transfer:
        """Asks the gateway to run the prompt on a prefiller. No KV blocks are held meanwhile."""
        self._transfer = asyncio.get_running_loop().create_future()
        await self._stream.write(pb.GenerateResponse(prefill_wanted=pb.PrefillWanted()))
        return await self._transfer

    async def wait_until_ready(self, unit: PromptUnit, then: Callable[[], None]) -> None:
        """Asks the gateway to have the unit encoded, and waits for its `ready`. `then` is called
        when that comes, even if this wait has been cancelled."""
        if unit.key not in self._ready:
            self._ready[unit.key] = asyncio.get_running_loop().create_future()
            self._wanted.add(unit.key)
        self._ready[unit.key].add_done_callback(lambda _: then())
        await self._wait(self._ready[unit.key])

    async def receive(self, unit: PromptUnit, slot: Slot) -> None:
        """Asks the gateway for the embedding itself, and fills the slot with it."""
        with self._area.draft(unit, slot) as tensor:
            incoming = self._incoming[unit.key] = _Incoming(tensor)
            self._missing.add(unit.key)
            try:
                await self._wait(incoming.whole)
            finally:
                del self._incoming[unit.key]
            await self._area.publish(tensor, slot)

    async def _send_wanted(self) -> None:
        while keys := await self._wanted.take():
            await self._stream.write(pb.GenerateResponse(wanted=pb.Wanted(unit_keys=keys)))

    async def _send_missing(self) -> None:
        while keys := await self._missing.take():
            await self._stream.write(pb.GenerateResponse(missing=pb.Missing(unit_keys=keys)))

    async def _listen(self) -> None:
        """Reads the gateway's messages, and drops those about units that are no longer awaited."""
        while message := await self._stream.read_any():
            self._last_heard = time.monotonic()
            match message.WhichOneof("step"):
                case "ready":
                    if ready := self._ready.pop(message.ready, None):
                        ready.set_result(None)
                case "tensor":
                    if incoming := self._incoming.get(message.tensor.unit_key):
                        await self._add(incoming, message.tensor)
                case "stop_choice":
                    if message.stop_choice < self._num_choices:
                        self.stopped_choices.add(message.stop_choice)
                case "transfer" if self._transfer and not self._transfer.done():
                    self._transfer.set_result(message.transfer)
                case other:
                    raise InvalidRequest(f"Expected ready, tensor or stop_choice, not {other}.")

    async def _add(self, incoming: _Incoming, chunk: TensorChunk) -> None:
        if chunk.first:
            incoming.counter = messages.ChunkCounter(incoming.tensor.spec)
        if not incoming.counter or incoming.whole.done():  # a leftover chunk of an earlier reply
            return
        await self._area.run(partial(incoming.tensor.write_at, *incoming.counter.add(chunk)))
        if incoming.counter.is_whole:
            incoming.whole.set_result(None)

    async def _wait(self, answered: asyncio.Future[None]) -> None:
        """Waits for the answer, with a timeout because a waiting sequence holds KV blocks. Any
        message from the gateway restarts the timeout, since a large request's units queue behind
        each other."""
        asked = time.monotonic()
        while not answered.done():
            left_s = max(asked, self._last_heard) + self._timeout_s - time.monotonic()
            if left_s <= 0:
                raise UpstreamUnavailable(
                    f"No embedding arrived within the decoder's --embedding-timeout of "
                    f"{self._timeout_s:g} seconds. The encoders are stuck or far behind.",
                    code="embedding_timeout",
                )
            await asyncio.wait([answered], timeout=left_s)
