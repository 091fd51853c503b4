"""The two ends of a bidirectional call. Every message has one `step`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from chiasm.errors import InvalidRequest, Unavailable
from chiasm.rpc import status
from chiasm.settings import MIB
from chiasm.telemetry import traces
from chiasm.telemetry.logs import request_id

In = TypeVar("In", bound=Message)
Out = TypeVar("Out", bound=Message)

CHUNK_BYTES = MIB
REQUEST_ID_KEY = "x-request-id"
EOF: object = grpc.aio.EOF


def chunks(data: bytes | memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


class ServerStream(Generic[In, Out]):
    def __init__(self, context: grpc.aio.ServicerContext[In, Out]) -> None:
        self._read = context.read
        self.write: Callable[[Out], Awaitable[None]] = context.write

    async def read(self, step: str) -> In:
        message = await self._read()
        if message is EOF:
            raise Unavailable(f"The caller's stream ended before its {step}.")
        if not message.HasField(step):
            raise InvalidRequest(f"Expected {step}, not {message.WhichOneof('step')}.")
        return message

    async def read_bytes(self, step: str, num_bytes: int) -> memoryview:
        """Joins the chunks that the `step` messages carry."""
        data = memoryview(bytearray(num_bytes))
        filled = 0
        while filled < num_bytes:
            chunk = getattr(await self.read(step), step)
            if filled + len(chunk) > num_bytes:
                raise InvalidRequest(f"More than the announced {num_bytes} bytes of {step}.")
            data[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return data


class ClientStream(Generic[Out, In]):
    def __init__(self, role: str, call: grpc.aio.StreamStreamCall[Out, In]) -> None:
        self._role = role
        self._call = call

    async def write(self, message: Out) -> None:
        # A write fails once the call has ended. The next read then gives the reason.
        with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            await self._call.write(message)

    async def read(self) -> In:
        try:
            message = await self._call.read()
        except grpc.aio.AioRpcError as failure:
            raise status.to_error(self._role, failure) from None
        if message is EOF:
            raise Unavailable(f"The {self._role} ended its answer early.")
        return message  # type: ignore[return-value]


@contextmanager
def open_stream(
    role: str, method: grpc.aio.StreamStreamMultiCallable[Out, In]
) -> Iterator[ClientStream[Out, In]]:
    """Leaving the block cancels whatever the peer is still doing."""
    headers = {REQUEST_ID_KEY: request_id.get()} | traces.outgoing_headers()
    call: Any = method(metadata=tuple(headers.items()))
    try:
        yield ClientStream(role, call)
    finally:
        call.cancel()
