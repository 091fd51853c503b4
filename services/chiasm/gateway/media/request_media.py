"""One request's calls to the preprocessors, which measure its files, cut them into units, and have
the units encoded.

A decoder may ask for a unit that nobody is encoding or that Redis has lost, and its file is then
prepared again. So a request's URLs are kept until its last token, and one that gives other bytes
the second time is a 409.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any, Self

from chiasm.gateway.context import RequestContext
from chiasm.gateway.media.inline import InlineEmbeddings
from chiasm.gateway.media.prepare import Replies, prepare
from chiasm.gateway.request import Prompt
from chiasm.runtime.concurrency import BatchQueue, Tasks
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import (
    MediaChanged,
    Overloaded,
    RequestError,
    Unavailable,
)
from chiasm.wire import messages
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.retries import Retries
from chiasm.wire.types import Layout
from chiasm.wire.v1 import preprocessor_pb2 as pb
from chiasm.wire.v1.common_pb2 import TensorChunk
from chiasm.wire.v1.peer_pb2 import DescribeResponse

log = logging.getLogger(__name__)

# How long to batch the units that a decoder asks for. It asks for a file's units at nearly the same
# time, and one call decodes the file once for all of them.
GATHER_WANTED_S = 0.01


class RequestMedia:
    """Call `plan`, then `cut`, inside `async with`. Leaving the block cancels any encoding."""

    def __init__(
        self,
        pool: Pool,
        prompt: Prompt,
        decoder: DescribeResponse,
        ctx: RequestContext,
        *,
        fast_resize: bool = False,
    ) -> None:
        self._pool = pool
        self._fast_resize = fast_resize
        self._prompt = prompt
        self._decoder = decoder
        self._ctx = ctx
        self._layouts: list[Layout] = []
        items = [(item, b"") for item in prompt.media]
        self._first_call: Replies = prepare(pool, self._start(), items, ctx.files)
        self._tasks = Tasks(lambda error: log.error("encoding failed", exc_info=error))
        self._cleanup = AsyncExitStack()
        # The outcome of each unit that this request has had encoded, or is waiting for: an error,
        # or None for success.
        self._outcomes: dict[bytes, asyncio.Future[RequestError | None]] = {}
        self._lost = BatchQueue[bytes]()  # units that the decoder wants, not yet requested
        self._encoded: set[bytes] = set()
        self._stage_seconds: dict[str, float] = {}
        self._last_ready_at = 0.0
        self.items: Sequence[pb.PreparedItem] = ()
        self.inline = InlineEmbeddings(ctx.held_bytes)

    async def __aenter__(self) -> Self:
        self._cleanup.push_async_callback(self._first_call.aclose)
        await self._cleanup.enter_async_context(self._tasks)
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self._cleanup.aclose()

    async def plan(self) -> list[Layout]:
        """Has the files fetched and measured. No pixel is decoded yet."""
        if self._prompt.media:
            await self._ctx.files.look_up(self._prompt.media)
            self._layouts = _read_plan(await anext(self._first_call))
        return self._layouts

    async def cut(self) -> None:
        """Returns once every unit's key is known. New units are then on their way to encoders."""
        if not self._prompt.media:
            return
        while not (reply := await anext(self._first_call)).HasField("keys"):
            if reply.HasField("plan") and _read_plan(reply) != self._layouts:
                raise MediaChanged("A URL's content changed during the request.")
            self._note(reply)
        self._note(reply)
        self.items, self._stage_seconds = reply.keys.items, dict(reply.keys.stage_seconds)
        new_keys = [key for key in reply.keys.encoding_unit_keys if key not in self._outcomes]
        self._expect(new_keys)
        self._tasks.start(self._follow_first_call(new_keys))
        self._tasks.start(self._encode_lost())

    @property
    def fingerprint(self) -> str:
        """That under which the units are encoded."""
        return self._decoder.fingerprint

    @property
    def affinity(self) -> bytes:
        """A hash of what the conversation's later turns will also begin with."""
        prompt = self._prompt
        first_item = self.items[0].source_key if prompt.prefix_has_media else b""
        return digest(prompt.cache_salt, prompt.routing_prefix, first_item)

    def is_encoding(self, key: bytes) -> bool:
        return key in self._outcomes and not self._outcomes[key].done()

    async def make_ready(self, key: bytes) -> None:
        """Returns once the unit has been encoded. Starts the encoding unless it is under way."""
        if key in self._outcomes and await asyncio.shield(self._outcomes[key]) is None:
            return
        if not self.is_encoding(key):
            self._expect([key])
            self._lost.add(key)
        if error := await asyncio.shield(self._outcomes[key]):
            raise error.detached()

    async def tensors(self, keys: Collection[bytes]) -> AsyncGenerator[TensorChunk, None]:
        """These units' embeddings, for a decoder that cannot get them from the cache."""
        lost = set(keys)
        self._ctx.num_inline_units += len(lost)
        for key in keys:
            if chunks := self.inline.get(key):
                lost.remove(key)
                for chunk in chunks:
                    yield chunk
                self.inline.release(key)
        if not lost:
            return
        async with aclosing(self._call_again(lost, repair_unit_keys=lost)) as replies:
            async for reply in replies:
                if reply.HasField("tensor"):
                    yield reply.tensor
                elif reply.HasField("keys"):
                    self._note(reply)

    def note_prefilled(self, began: float, transferred: float | None = None) -> None:
        """Records the request's stage timings when its first token arrives.

        The prefill started at `began` and overlaps the encoding, so "prefill" counts only the time
        after the last embedding. If a prefiller finished at `transferred`, the time until then is
        "remote-prefill".
        """
        self.inline.release_all()
        overlap_s = max(0, self._last_ready_at - began)
        if self._stage_seconds:
            self._stage_seconds["encode"] += overlap_s
        self._stage_seconds["prefill"] = time.perf_counter() - began - overlap_s
        if transferred:
            remote_s = max(0, transferred - began - overlap_s)
            self._stage_seconds["remote-prefill"] = remote_s
            self._stage_seconds["prefill"] -= remote_s
        for stage in ("fetch", "preprocess", "encode", "remote-prefill", "prefill"):
            if stage in self._stage_seconds:
                self._ctx.spent(stage, self._stage_seconds[stage])
        keys = {key for item in self.items for key in item.unit_keys}
        self._ctx.num_cached_units += len(keys - self._encoded)
        self._ctx.num_encoded_units += len(self._encoded)

    async def _follow_first_call(self, keys: Collection[bytes]) -> None:
        """Reads the rest of the first Prepare call. Its failure does not fail the request: a unit
        that the decoder turns out to need is requested again."""
        try:
            with suppress(RequestError):
                async with aclosing(self._first_call) as replies:
                    while (reply := await anext(replies, None)) and not reply.HasField("plan"):
                        self._note(reply)
        finally:
            self._settle(keys, RequestError("The unit was not encoded."))

    async def _encode_lost(self) -> None:
        """Has the units that `make_ready` queues encoded again, in batches."""
        while keys := await self._lost.take(GATHER_WANTED_S):
            failure = RequestError("An evicted embedding could not be made again.")
            outcomes = [self._outcomes[key] for key in keys]
            try:
                async with aclosing(self._call_again(keys, wanted_unit_keys=keys)) as replies:
                    async for reply in replies:
                        self._note(reply)
            except RequestError as error:
                failure = error.detached()
            finally:
                for outcome in outcomes:
                    if not outcome.done():
                        outcome.set_result(failure)

    async def _call_again(self, keys: Collection[bytes], **fields: Any) -> Replies:
        """Prepares again only the files that hold these units. The request is already admitted, so
        an overload is retried until the decoder's --embedding-timeout ends the request."""
        needed, items = set(keys), []
        for media, item in zip(self._prompt.media, self.items, strict=True):
            if not needed.isdisjoint(item.unit_keys):
                needed.difference_update(item.unit_keys)
                items.append((media, item.source_key))
        retries = Retries(self._pool.role)
        while True:
            try:
                call = prepare(self._pool, self._start(**fields), items, self._ctx.files)
                async with aclosing(call) as replies:
                    async for reply in replies:
                        if reply.HasField("keys"):
                            _check_keys(reply.keys, keys)
                        yield reply
                return
            except (Overloaded, Unavailable) as error:
                await retries.wait_after(error)

    def _start(self, **fields: Any) -> pb.PrepareStart:
        return pb.PrepareStart(
            fingerprint=self._decoder.fingerprint,
            dtype=self._decoder.dtype,
            cache_salt=self._prompt.cache_salt,
            options_json=json.dumps(dict(self._prompt.media_options)),
            fast_resize=self._fast_resize,
            page_break=self._prompt.page_break,
            numbered_page_break=self._prompt.numbered_page_break,
            **fields,
        )

    def _note(self, reply: pb.PrepareResponse) -> None:
        if reply.work_seconds:
            stage = "encode" if reply.ready else "preprocess"
            work = self._ctx.work_seconds
            work[stage] = work.get(stage, 0) + reply.work_seconds
        match reply.WhichOneof("step"):
            case "keys":
                self._encoded.update(reply.keys.encoding_unit_keys)
            case "ready":
                self._note_ready(reply.ready)
            case "tensor":
                if self.inline.add(reply.tensor):
                    self._note_ready(reply.tensor.unit_key)

    def _note_ready(self, key: bytes) -> None:
        self._last_ready_at = time.perf_counter()
        if not self.is_encoding(key):
            self._expect([key])
        self._settle([key], None)

    def _expect(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._outcomes[key] = asyncio.get_running_loop().create_future()

    def _settle(self, keys: Iterable[bytes], outcome: RequestError | None) -> None:
        for key in filter(self.is_encoding, keys):
            self._outcomes[key].set_result(outcome)


def _read_plan(reply: pb.PrepareResponse) -> list[Layout]:
    return [messages.read_layout(layout) for layout in reply.plan.layouts]


def _check_keys(cut: pb.PrepareKeys, expected: Collection[bytes]) -> None:
    """Checks that a file gave the same units again. Another release may give other pixels."""
    if not {key for item in cut.items for key in item.unit_keys}.issuperset(expected):
        raise MediaChanged("A file gave other pixels when it was decoded again.")
