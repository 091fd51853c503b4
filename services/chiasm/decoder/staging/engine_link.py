"""The socket between vLLM's scheduler and the decoder service. Each message is a line of JSON.

    scheduler: ["claim", TICKET, REQUEST_ID, NAME]   stage this unit of this request
    service:   [TICKET, PATH]                        it is staged there, until it is released
    service:   [TICKET, "encoding"]                  it waits for an encoder
    service:   [TICKET, "encoded"]                   that wait is over; sent even after a release
    scheduler: ["release", TICKET]                   staged or not, it is of no more use
    scheduler: ["decline", REQUEST_ID]               it has more to compute than it allows

A ticket's number is never used again, so an answer that crosses a release is harmless.
"""

import asyncio
import json
import logging
import select
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from chiasm.runtime.concurrency import Tasks
from chiasm.runtime.errors import StartupError

log = logging.getLogger(__name__)

SOCKET_NAME = "staging.sock"  # in the engine's private folder
# An extra argument of a request: the most prompt tokens that this engine may compute for it.
MAX_UNCACHED = "chiasm_max_uncached"
TENANT = "chiasm_tenant"  # another: its name and weight
WRITTEN = "chiasm_written"  # another: the tokens of its answer that a lost decoder wrote
GRAMMAR_BACKEND = "chiasm"  # the engine's name for `plugin.grammar.Grammars`
ENCODING, ENCODED = "encoding", "encoded"

# Takes a request's id, a unit's name, and a function that tells the scheduler its path or state.
ClaimHandler: TypeAlias = Callable[[str, str, Callable[[str], None]], Coroutine[Any, Any, None]]


class SchedulerEnd:
    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._unfinished_line = b""

    def send(self, messages: Sequence[Sequence[object]]) -> None:
        self._socket.sendall(b"".join(map(_line, messages)))

    def receive(self, timeout_s: float) -> list[tuple[int, str]]:
        """The tickets of which there is news, each with its path or state."""
        if not self._poller.poll(timeout_s * 1000):
            return []
        if not (data := self._socket.recv(65536)):
            raise ConnectionError("the decoder service has gone")
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        return [tuple(json.loads(line)) for line in lines]


@asynccontextmanager
async def serve_schedulers(
    folder: Path, handler: ClaimHandler, note_declined: Callable[[str], None] = lambda _: None
) -> AsyncIterator[None]:
    """Listens for schedulers, of which data parallelism has several. The handler runs for each
    claim, and is cancelled when the claim is released."""
    try:
        server = await asyncio.start_unix_server(
            partial(_serve, handler, note_declined), folder / SOCKET_NAME
        )
    except OSError as error:
        raise StartupError(f"cannot listen in {folder} ({error}); set a shorter TMPDIR") from None
    with closing(server):
        yield


async def _serve(
    handler: ClaimHandler,
    note_declined: Callable[[str], None],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    def announce(ticket: int, news: str) -> None:
        if not writer.is_closing():
            writer.write(_line([ticket, news]))  # no drain(): the staging window bounds the backlog

    claims: dict[int, asyncio.Task[None]] = {}
    released: set[asyncio.Task[None]] = set()  # that have yet to give their room back
    with closing(writer), suppress(ConnectionError):
        async with Tasks(lambda error: log.error("a claim failed", exc_info=error)) as tasks:
            async for line in reader:
                match json.loads(line):
                    case ["claim", ticket, request_id, name]:
                        if released:
                            await asyncio.wait(released)
                        job = handler(request_id, name, partial(announce, ticket))
                        claims[ticket] = tasks.start(job)
                    case ["release", ticket]:
                        task = claims.pop(ticket)
                        task.cancel()
                        released.add(task)
                        task.add_done_callback(released.discard)
                    case ["decline", request_id]:
                        note_declined(request_id)


def _line(message: Sequence[object]) -> bytes:
    return json.dumps(message).encode() + b"\n"
