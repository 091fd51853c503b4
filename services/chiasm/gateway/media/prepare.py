"""A Prepare call, on the first preprocessor that takes it."""

import json
import random
from collections.abc import AsyncGenerator, Sequence
from typing import TypeAlias

from chiasm.gateway.media.data_files import DataFile, data_file
from chiasm.gateway.request import Media
from chiasm.gateway.stored_files import StoredFiles
from chiasm.runtime.concurrency import gather, in_thread_if_large
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.streams import CHUNK_BYTES, ClientStream, chunks, open_stream
from chiasm.wire.v1 import preprocessor_pb2 as pb
from chiasm.wire.v1.preprocessor_pb2_grpc import PreprocessorServiceStub

Stream: TypeAlias = ClientStream[pb.PrepareRequest, pb.PrepareResponse]
Replies: TypeAlias = AsyncGenerator[pb.PrepareResponse, None]

KINDS = {
    "image": pb.MEDIA_KIND_IMAGE,
    "video": pb.MEDIA_KIND_VIDEO,
    "audio": pb.MEDIA_KIND_AUDIO,
    "document": pb.MEDIA_KIND_DOCUMENT,
}


async def prepare(
    pool: Pool, start: pb.PrepareStart, items: Sequence[tuple[Media, bytes]], stored: StoredFiles
) -> Replies:
    """Yields the call's replies until it is done. The first is the plan, and the preprocessor
    proceeds only when the next is asked for. If it is lost, the replies restart with another's
    plan.

    `items` are added to `start`, each with the source key that it must still have, if any.
    """
    given = [media.url for media, _ in items]
    files = await in_thread_if_large(sum(map(len, given)), lambda: [*map(data_file, given)])
    urls: list[str | bytes] = []
    for (media, source_key), file in zip(items, files, strict=True):
        # An ASCII URL's length in bytes is known without a copy, so it is encoded as it is sent.
        urls.append("" if file else media.url if media.url.isascii() else media.url.encode())
        item = start.items.add(
            kind=KINDS[media.kind],
            param=media.param,
            url_bytes=len(urls[-1]),
            low_detail=media.low_detail,
            expected_source_key=source_key,
            answered=media.answered,
            pages=media.pages,
            options_json=json.dumps(dict(media.options)) if media.options else "",
        )
        if file:
            item.file_hash, item.file_bytes = file.hash, file.num_bytes
        elif media.file_id:
            content = stored.found[media.file_id].content
            item.file_hash, item.file_bytes = bytes.fromhex(content.hash), content.num_bytes

    def least_busy_first() -> list[Peer]:
        return sorted(pool.ready(), key=lambda peer: (peer.calls.count, random.random()))

    stream: Stream
    for attempt in pool.attempts(least_busy_first):
        with (
            attempt as peer,
            open_stream(
                pool.role,
                peer.stub(PreprocessorServiceStub).Prepare,
                caller_closes=True,
                among=peer.streams,
            ) as stream,
        ):
            # Read during the upload, so that a refusal ends it.
            plan, _ = await gather([stream.read(), _upload(stream, start, urls)])
            assert plan is not None
            if wanted := plan.files_wanted.file_hashes:
                sending = _send_files(stream, wanted, files, stored)
                plan, _ = await gather([stream.read(), sending])
                assert plan is not None
            yield plan
            await stream.write(pb.PrepareRequest(proceed=pb.PrepareProceed()))
            while not (reply := await stream.read()).HasField("done"):
                yield reply
            return


async def _send_files(
    stream: Stream, hashes: Sequence[bytes], files: Sequence[DataFile | None], stored: StoredFiles
) -> None:
    in_request = {file.hash: file for file in files if file}
    for file_hash in hashes:
        if file := in_request.get(file_hash):
            for chunk in file.chunks():
                await stream.write(pb.PrepareRequest(file_chunk=chunk))
        else:
            async for part in stored.read(file_hash):
                for chunk in chunks(part):
                    await stream.write(pb.PrepareRequest(file_chunk=chunk))


async def _upload(stream: Stream, start: pb.PrepareStart, urls: Sequence[str | bytes]) -> None:
    """Sends the start and the URLs. Small URLs share a message, which saves event loop turns."""
    await stream.write(pb.PrepareRequest(start=start))
    pending = b""
    for url in urls:
        for begin in range(0, len(url), CHUNK_BYTES):
            piece = url[begin : begin + CHUNK_BYTES]
            pending += piece.encode() if isinstance(piece, str) else piece
            if len(pending) >= CHUNK_BYTES:
                await stream.write(pb.PrepareRequest(url_chunk=pending))
                pending = b""
    if pending:
        await stream.write(pb.PrepareRequest(url_chunk=pending))
