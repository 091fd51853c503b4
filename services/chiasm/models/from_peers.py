"""The checkpoint of a gateway or a preprocessor, which need only its small files."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.identity import checkpoint_id
from chiasm.models.registry import is_tuned
from chiasm.runtime.settings import WeightlessSettings
from chiasm.wire.rpc import model_files
from chiasm.wire.rpc.pool import NO_OWNER, Owner, Pool
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1.peer_pb2 import DescribeResponse


async def own_checkpoint(settings: WeightlessSettings) -> Checkpoint | None:
    """The one that MODEL names, or None with --model-from-peers."""
    if settings.model_from_peers:
        return None
    return await asyncio.to_thread(Checkpoint, settings.model, settings.revision)


@asynccontextmanager
async def open_checkpoint(
    settings: WeightlessSettings,
    own: Checkpoint | None,
    role: str,
    peers: Sequence[str],
    owner: Owner = NO_OWNER,
) -> AsyncIterator[Checkpoint]:
    """`own`, if it is a tuned family's. Only vLLM can describe another model, so its files come
    from a peer that has the same one, and last only as long as the block."""
    if own and is_tuned(own, settings.encoder_impl):
        yield own
        return
    expected = DescribeResponse(role=role, model=settings.model, revision=settings.revision or "")
    if own:
        expected = DescribeResponse(role=role, checkpoint_id=checkpoint_id(own, tuned=False))
    with TemporaryDirectory(prefix="chiasm-model-") as folder:
        pool = Pool(peers, expected, tls=PeerTls.of(settings), owner=owner)
        commit = await model_files.download(pool, Path(folder))
        checkpoint = Checkpoint(folder)
        checkpoint.name, checkpoint.peers_commit = settings.model, commit
        yield checkpoint
