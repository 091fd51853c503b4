"""The two ends of a bidirectional call. Each message sets one field of a oneof named `step`.

A refusal is a message in the stream, since gRPC can lose a status that arrives during an upload.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from chiasm.runtime.errors import InvalidRequest, Unavailable
from chiasm.runtime.settings import MIB
from chiasm.runtime.telemetry import traces
from chiasm.runtime.telemetry.logs import request_id
from chiasm.runtime.tenancy import current_tenant
from chiasm.wire.rpc import status

In = TypeVar("In", bound=Message)
Out = TypeVar("Out", bound=Message)

CHUNK_BYTES = MIB
CALLER_SILENCE_S = 600  # the read timeout; long, since a caller may be waiting for busy encoders
REQUEST_ID_KEY = "x-request-id"
CALLER_CLOSES_KEY = "chiasm-caller-closes"  # see Failure in common.proto
EOF: object = grpc.aio.EOF


def chunks(data: bytes | memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


class ServerStream(Generic[In, Out]):
    def __init__(self, context: grpc.aio.ServicerContext[In, Out]) -> None:
        self._context = context
        self._writing = asyncio.Lock()  # gRPC takes one write at a time
        self.can_write = True  # false after a cancelled write, which gRPC may still be sending

    async def write(self, message: Out) -> None:
        async with self._writing:
            self.can_write = False
            await self._context.write(message)
            self.can_write = True

    async def read_any(self) -> In | None:
        """The next message, or None once the caller has stopped writing."""
        message = await self._context.read()
        return None if message is EOF else message

    async def read(self, step: str) -> In:
        """The next message, which must be of this step."""
        message = None
        with suppress(TimeoutError):
            async with asyncio.timeout(CALLER_SILENCE_S):
                message = await self.read_any()
        if message is None:
            raise Unavailable(f"The caller's stream ended, or fell silent, before its {step}.")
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
    def __init__(
        self, role: str, call: grpc.aio.StreamStreamCall[Out, In], caller_closes: bool = False
    ) -> None:
        self._role = role
        self._call = call
        self._caller_closes = caller_closes
        self._writing = asyncio.Lock()  # gRPC takes one write at a time
        self._own_error: BaseException | None = None

    async def write(self, message: Out) -> None:
        """Sends a message. If the call has ended it does nothing, and the next read raises."""
        async with self._writing:
            with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                await self._call.write(message)

    async def read(self) -> In:
        try:
            message: Any = await self._call.read()
        except grpc.aio.AioRpcError as failure:
            raise status.to_error(self._role, failure) from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._own_error and task and not task.cancelling():
                raise self._own_error from None
            raise
        if message is EOF:
            raise status.peer_lost(self._role, f"The {self._role} ended its answer early.")
        if self._caller_closes and message.HasField("failure"):
            raise status.read_failure(self._role, message.failure)
        return message  # type: ignore[no-any-return]

    def fail(self, error: BaseException) -> None:
        """Cancels the call, and makes its reader raise `error`."""
        self._own_error = self._own_error or error
        self._call.cancel()


@contextmanager
def open_stream(
    role: str,
    method: grpc.aio.StreamStreamMultiCallable[Out, In],
    *,
    caller_closes: bool = False,
    among: set[ClientStream[Any, Any]] | None = None,
) -> Iterator[ClientStream[Out, In]]:
    """Opens a call. Leaving the block cancels whatever the peer is still doing.

    Set `caller_closes` if the caller may be writing when the peer fails: the error then comes as a
    message, so the caller must read while it writes. `among` is the peer's set of open streams,
    which the pool fails if the peer stops answering.
    """
    headers = (
        {REQUEST_ID_KEY: request_id.get()}
        | current_tenant.get().headers()
        | traces.outgoing_headers()
    )
    if caller_closes:
        headers[CALLER_CLOSES_KEY] = "true"
    call: Any = method(metadata=tuple(headers.items()))
    stream: ClientStream[Out, In] = ClientStream(role, call, caller_closes)
    streams = set() if among is None else among
    streams.add(stream)
    try:
        yield stream
    finally:
        streams.remove(stream)
        call.cancel()
