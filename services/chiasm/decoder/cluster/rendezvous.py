"""A decoder's nodes wait for each other here before they start vLLM.

One may finish its download hours after another, and vLLM's own waits end after five to ten
minutes. They meet on the port that vLLM uses next, so no other has to be open.
"""

import asyncio
import logging
from contextlib import closing, suppress

from chiasm.runtime.errors import StartupError

log = logging.getLogger(__name__)

HERE, GO = b"here\n", b"go\n"
RETRY_INTERVAL_S = 1
GREETING_TIMEOUT_S = 10


async def meet(node_rank: int, num_nodes: int, host: str, port: int) -> None:
    """Returns once every node has called this."""
    if num_nodes > 1:
        log.info("waiting for the other nodes of %s:%d to have the weights", host, port)
        await (_join(host, port) if node_rank else _gather(num_nodes - 1, port))


async def _gather(count: int, port: int) -> None:
    waiting: set[asyncio.StreamWriter] = set()
    complete = asyncio.Event()

    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            async with asyncio.timeout(GREETING_TIMEOUT_S):
                greeting = await reader.readexactly(len(HERE))
            if greeting != HERE:
                return
            waiting.add(writer)
            if len(waiting) >= count:
                complete.set()
            try:
                await reader.read(1)  # returns when the node disconnects
            finally:
                waiting.remove(writer)

    try:
        server = await asyncio.start_server(admit, port=port)  # on every address, as torch does
    except OSError as error:
        raise StartupError(f"cannot listen on --master-port {port}: {error.strerror}") from None
    with closing(server):
        await complete.wait()
    for writer in waiting:
        writer.write(GO)


async def _join(host: str, port: int) -> None:
    while True:
        with suppress(OSError, EOFError):  # the first node, or its DNS name, is not there yet
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer):
                writer.write(HERE)
                if await reader.readexactly(len(GO)) == GO:
                    return
        await asyncio.sleep(RETRY_INTERVAL_S)
