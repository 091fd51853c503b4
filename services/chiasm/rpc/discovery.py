"""Where a pool's peers are. Each source yields the whole set of addresses as it changes."""

from collections.abc import AsyncIterator

from chiasm.errors import StartupError


def discover(spec: str) -> AsyncIterator[set[str]]:
    host, _, port = spec.rpartition(":")
    if not host or not port.isdigit():
        raise StartupError(f"the peer {spec!r} is not HOST:PORT")
    return _fixed(spec)


async def _fixed(address: str) -> AsyncIterator[set[str]]:
    yield {address}
