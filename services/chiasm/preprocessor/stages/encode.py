"""The last stage: cuts new files into units, and has those encoded that the cache lacks.

Four budgets bound the work. Two are shared by all requests: `backlog_tokens` (admitted, and not yet
encoded) and `pixel_bytes` (decoded, and not yet encoded). Two keep one request from crowding out
the others: `decoded_ahead`, its share of `pixel_bytes`, and `in_flight`, its share of the encoders'
queues.

Two kinds of file are encoded only if the engine asks: one whose keys are known, and one that stands
before an assistant's turn, which the prefix cache probably covers. So flushing Redis costs a
conversation only some decoding.
"""

import asyncio
import time
from collections.abc import Sequence
from itertools import starmap
from typing import TypeAlias

from chiasm.cache.store import SourceEntry
from chiasm.preprocessor import metrics
from chiasm.preprocessor.stages.call import Call, Source, distinct_media, errors_at
from chiasm.preprocessor.stages.encoders import REQUEST_SHARE, EncodeTask
from chiasm.preprocessor.workers.jobs import DecodeJob
from chiasm.runtime.budget import Budget
from chiasm.runtime.concurrency import TaskGroup, gather
from chiasm.wire import messages
from chiasm.wire.rpc.streams import ServerStream
from chiasm.wire.types import TensorSpec, UnitShape
from chiasm.wire.v1 import preprocessor_pb2 as pb

Stream: TypeAlias = ServerStream[pb.PrepareRequest, pb.PrepareResponse]


class Encoding:
    def __init__(self, call: Call, items: Sequence[Source], stream: Stream) -> None:
        self._call, self._shared, self._start = call, call.shared, call.start
        self._items, self._sources = items, distinct_media(items)
        self._stream = stream
        self._sending = asyncio.Lock()  # nothing may come between a tensor's chunks
        self._cached_units = {key for s in self._sources if s.cached for key in s.unit_keys}
        self._encoded_units: set[bytes] = set()
        self._seen_units: set[bytes] = set()
        self._decoding_s = self._decoded_until = 0.0

    async def run(self) -> None:
        shared = self._shared
        pending = [source for source in self._sources if not source.cached]
        num_tokens = sum(source.layout.num_rows for source in pending if not source.keys_only)
        if self._call.asked_for:  # their request was admitted already, and is not refused now
            in_flight = Budget(await shared.encoders.admit_again(self._start.fingerprint))
            backlog = 0
        else:
            in_flight = Budget(shared.encoders.admit(self._start.fingerprint) if num_tokens else 0)
            backlog = min(num_tokens, int(shared.backlog_tokens.capacity * REQUEST_SHARE))
        decoded_ahead = Budget(int(shared.pixel_bytes.capacity * REQUEST_SHARE))
        began = time.perf_counter()
        with shared.backlog_tokens.take(backlog):
            cuts = [self._cut(source, decoded_ahead, in_flight) for source in pending]
            await gather([*cuts, self._announce_keys(pending, began)])

    async def _announce_keys(self, pending: Sequence[Source], began: float) -> None:
        for source in pending:
            await source.is_cut.wait()
        if not self._call.asked_for:
            metrics.LOOKUPS.labels("source", "hit").inc(len(self._sources) - len(pending))
            metrics.LOOKUPS.labels("source", "miss").inc(len(pending))
            metrics.LOOKUPS.labels("unit", "hit").inc(len(self._cached_units))
        metrics.LOOKUPS.labels("unit", "miss").inc(len(self._encoded_units))
        keys = pb.PrepareKeys(
            items=[pb.PreparedItem(source_key=s.key, unit_keys=s.unit_keys) for s in self._items],
            encoding_unit_keys=self._encoded_units,
            stage_seconds=self._stage_seconds(pending, began),
        )
        await self._send(pb.PrepareResponse(keys=keys, work_seconds=self._call.work_s))

    async def _cut(self, source: Source, decoded_ahead: Budget, in_flight: Budget) -> None:
        """Decodes a file, cuts it into units and has them encoded. Of a known file, only the parts
        with a wanted unit are decoded again."""
        start, shared = self._start, self._shared
        whole = DecodeJob(
            source.options, source.layout, start.fingerprint, start.cache_salt, source.keys_only
        )
        jobs = dict(whole.split())
        if source.unit_keys and self._call.asked_for and len(jobs) > 1:
            jobs = {
                first: job
                for first, job in jobs.items()
                if self._call.asked_for & {*source.unit_keys[first : first + len(job.layout.units)]}
            }
        source.unit_keys = source.unit_keys or [b""] * len(source.layout.units)
        uncut = set(jobs)

        async def note_cut(first: int) -> None:
            uncut.remove(first)
            if not uncut:
                metrics.DECODED.labels(source.options.kind).inc()
                entry = SourceEntry(source.layout, tuple(source.unit_keys))
                shared.recent_sources.put(source.key, entry)
                await shared.store.put_source(source.key, entry)
                source.is_cut.set()

        async def run(first: int, job: DecodeJob) -> None:
            num_bytes = 0 if job.keys_only else sum(shape.num_bytes for shape in job.layout.units)
            with (
                await decoded_ahead.wait_for(min(num_bytes, decoded_ahead.capacity)),
                await shared.pixel_bytes.wait_for(num_bytes),
            ):
                async with TaskGroup() as encodings:
                    await self._run_job(source, first, job, encodings, in_flight)
                    await note_cut(first)

        if not jobs:
            source.is_cut.set()
        with errors_at(source.param):
            await gather(starmap(run, jobs.items()))

    async def _run_job(
        self, source: Source, first: int, job: DecodeJob, encodings: TaskGroup, in_flight: Budget
    ) -> None:
        """Runs one decode job, and sends each unit to an encoder as soon as it has been cut."""
        shapes = enumerate(job.layout.units, first)

        async def look_up(key: bytes, shape: UnitShape, pixels: memoryview) -> None:
            if await self._must_encode(key, shape):
                encodings.start(self._encode(key, shape, pixels, in_flight))

        def take(key: bytes, pixels: memoryview) -> None:
            index, shape = next(shapes)
            source.unit_keys[index] = key
            if not job.keys_only:
                look_ups.start(look_up(key, shape, pixels))

        async with TaskGroup() as look_ups, self._call.worker_slots:
            began = time.perf_counter()
            work_s = await self._shared.workers.run(job, source.file, take)
            self._call.work_s += work_s
            self._note_decoding(began)

    async def _must_encode(self, key: bytes, shape: UnitShape) -> bool:
        """True once for each distinct unit that this call has to send to an encoder."""
        if key in self._seen_units or key in self._cached_units:
            return False
        if self._call.asked_for and key not in self._call.asked_for:
            return False
        self._seen_units.add(key)  # before any await, so that an identical tile returns above
        repairing = bool(self._start.repair_unit_keys)
        if not repairing and await self._shared.store.present_units({key: self._spec(shape)}):
            self._cached_units.add(key)
            if self._call.asked_for:
                await self._announce_ready(key)
            return False
        self._encoded_units.add(key)
        return True

    async def _encode(
        self, key: bytes, shape: UnitShape, pixels: memoryview, in_flight: Budget
    ) -> None:
        spec, inline = self._spec(shape), bool(self._start.repair_unit_keys)
        work: list[float] = []
        task = EncodeTask(self._start.fingerprint, key, shape, spec, pixels, inline, work.append)
        with await in_flight.wait_for(min(shape.num_bytes + spec.num_bytes, in_flight.capacity)):
            if embedding := await self._shared.encoders.encode(task):
                async with self._sending:
                    for chunk in messages.tensor_chunks(key, embedding):
                        await self._stream.write(pb.PrepareResponse(tensor=chunk))
            else:
                await self._announce_ready(key, sum(work))

    async def _announce_ready(self, key: bytes, work_s: float = 0) -> None:
        await self._send(pb.PrepareResponse(ready=key, work_seconds=work_s))

    async def _send(self, reply: pb.PrepareResponse) -> None:
        async with self._sending:
            await self._stream.write(reply)

    def _spec(self, shape: UnitShape) -> TensorSpec:
        return self._shared.family.embedding_spec(shape, self._start.dtype)

    def _note_decoding(self, began: float) -> None:
        """Adds to the time in which at least one file was being decoded."""
        now = time.perf_counter()
        self._decoding_s += now - max(began, self._decoded_until)
        self._decoded_until = now

    def _stage_seconds(self, pending: Sequence[Source], began: float) -> dict[str, float]:
        """Each stage's duration. Time since `began` counts as encoding, unless spent decoding."""
        encoding_s = time.perf_counter() - began - self._decoding_s if pending else 0
        preprocess_s = self._call.stage_seconds["preprocess"] + self._decoding_s
        return self._call.stage_seconds | {"preprocess": preprocess_s, "encode": encoding_s}
