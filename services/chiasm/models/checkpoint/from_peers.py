"""The checkpoint of a gateway or a preprocessor, which need only its small files."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.settings import WeightlessSettings
from chiasm.wire.rpc import model_files
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1.peer_pb2 import DescribeResponse


@asynccontextmanager
async def open_checkpoint(
    settings: WeightlessSettings, role: str, peers: Sequence[str]
) -> AsyncIterator[Checkpoint]:
    """With --model-from-peers, the files come from a peer that was given the same model and
    revision, and last only as long as the block."""
    if not settings.model_from_peers:
        yield await asyncio.to_thread(Checkpoint, settings.model, settings.revision)
        return
    expected = DescribeResponse(role=role, model=settings.model, revision=settings.revision or "")
    with TemporaryDirectory(prefix="chiasm-model-") as folder:
        await model_files.download(Pool(peers, expected, tls=PeerTls.of(settings)), Path(folder))
        checkpoint = Checkpoint(folder)
        checkpoint.name = settings.model
        yield checkpoint
