"""Fetches a model's small files from a peer, for a service that has no hub, token or volume."""

import asyncio
import logging
import re
from pathlib import Path

import grpc

from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import MIB
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.v1.peer_pb2 import ModelFilesRequest
from chiasm.wire.v1.peer_pb2_grpc import PeerServiceStub

log = logging.getLogger(__name__)

FILE_NAME = re.compile(r"\w[\w.-]*")
MAX_BYTES = 256 * MIB
TIMEOUT_S = 60
POLL_INTERVAL_S = 0.2


async def download(pool: Pool, folder: Path) -> str:
    """Returns the files' commit, if they have one. Waits for as long as no peer is ready."""
    log.info("waiting for a ready %s, to get the model's files from it", pool.role)
    async with pool.running():
        while True:
            for peer in pool.ready():
                try:
                    files = await _read(peer)
                except grpc.aio.AioRpcError as error:
                    log.warning("no files from %s: %s", peer.address, error.details())
                    continue
                for name, content in files.items():
                    (folder / name).write_bytes(content)
                return peer.description.commit
            await asyncio.sleep(POLL_INTERVAL_S)


async def _read(peer: Peer) -> dict[str, bytearray]:
    files: dict[str, bytearray] = {}
    with peer.calls:
        call = peer.stub(PeerServiceStub).ModelFiles(ModelFilesRequest(), timeout=TIMEOUT_S)
        async for part in call:
            if not FILE_NAME.fullmatch(part.name):
                raise StartupError(f"{peer.address} has sent a file named {part.name!r}")
            files.setdefault(part.name, bytearray()).extend(part.data)
            if sum(map(len, files.values())) > MAX_BYTES:
                raise StartupError(f"the model's small files have over {MAX_BYTES // MIB} MiB")
    return files
