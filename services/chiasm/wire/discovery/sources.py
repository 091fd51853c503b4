"""Peer discovery. Each source yields the whole set of addresses whenever it may have changed."""

import asyncio
import logging
import re
import socket
from collections.abc import AsyncIterator

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import join_address

log = logging.getLogger(__name__)

SPEC = re.compile(r"(?:(?P<scheme>dns|kubernetes):///)?(?P<host>[^/\s]+):(?P<port>\d{1,5})")
DNS_INTERVAL_S = 1


def discover(spec: str) -> AsyncIterator[set[str]]:
    if not (match := SPEC.fullmatch(spec)):
        raise StartupError(
            f"the peer {spec!r} is none of HOST:PORT, dns:///NAME:PORT and "
            "kubernetes:///SERVICE[.NAMESPACE]:PORT"
        )
    if match["scheme"] == "dns":
        return _resolve(match["host"], int(match["port"]))
    if match["scheme"] == "kubernetes":
        from chiasm.wire.discovery.endpoint_slices import (
            EndpointSlices,  # its client is slow to import
        )

        return EndpointSlices(match["host"], int(match["port"])).addresses()
    return _fixed(spec)


async def _fixed(address: str) -> AsyncIterator[set[str]]:
    yield {address}


async def _resolve(name: str, port: int) -> AsyncIterator[set[str]]:
    """Polls DNS. A failed look-up keeps the last answer, since health checks drop dead peers."""
    failing = False
    while True:
        try:
            records = await asyncio.get_running_loop().getaddrinfo(
                name, port, type=socket.SOCK_STREAM
            )
        except OSError as error:
            if not failing:
                log.warning("cannot resolve %s: %s", name, error)
            failing = True
        else:
            failing = False
            # Use one address family, since a dual-stack peer would otherwise count twice.
            family = min(record[0] for record in records)
            yield {join_address(str(r[4][0]), port) for r in records if r[0] == family}
        await asyncio.sleep(DNS_INTERVAL_S)
