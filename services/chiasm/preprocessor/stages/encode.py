"""One request's media: load, plan, encode.

Four budgets bound the work. Two are shared by all requests: `backlog_tokens` (admitted, and not yet
encoded) and `pixel_bytes` (decoded, and not yet encoded). Two keep one request from crowding out
the others: `decoded_ahead`, its share of `pixel_bytes`, and `in_flight`, its share of the encoders'
queues.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, pairwise, starmap

from chiasm.cache.keys import source_key
from chiasm.cache.store import CacheStore, SourceEntry
from chiasm.models.family import Family
from chiasm.preprocessor import metrics
from chiasm.preprocessor.fetch.fetcher import Fetcher
from chiasm.preprocessor.formats import text_files
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.preprocessor.stages.encoders import REQUEST_SHARE, Encoders, EncodeTask
from chiasm.preprocessor.stages.recent_sources import RecentSources
from chiasm.preprocessor.workers.jobs import DecodeJob, DecodeOptions, ProbeJob
from chiasm.preprocessor.workers.pool import WorkerPool
from chiasm.runtime.budget import Budget, Lease
from chiasm.runtime.concurrency import TaskGroup, gather, in_thread_if_large
from chiasm.runtime.errors import InvalidRequest, MediaChanged, TooLarge
from chiasm.wire.types import Embedding, Layout, TensorSpec, UnitShape
from chiasm.wire.v1 import preprocessor_pb2 as pb

MAX_FETCHES_PER_REQUEST = 8


@dataclass(frozen=True)
class Resources:
    """What all of a preprocessor's requests share."""

    family: Family
    options: PreprocessorOptions
    fetcher: Fetcher
    store: CacheStore
    workers: WorkerPool
    encoders: Encoders
    backlog_tokens: Budget
    pixel_bytes: Budget
    recent_sources: RecentSources = field(default_factory=RecentSources)


@dataclass(eq=False)
class Source:
    """A distinct file under distinct options. A request may show it several times."""

    key: bytes
    param: str
    recipe: DecodeOptions
    file: bytes
    layout: Layout = field(init=False)
    unit_keys: list[bytes] = field(default_factory=list)
    is_text: bool = False  # it has a layout with its text, and nothing to cut or to cache
    cached: bool = False  # its unit keys are known, and this call need not encode any of them
    keys_only: bool = False  # it is cut for its keys, and encoded only when they are wanted
    is_cut: asyncio.Event = field(default_factory=asyncio.Event)


class Preparation:
    def __init__(
        self,
        shared: Resources,
        start: pb.PrepareStart,
        send_inline: Callable[[bytes, Embedding], Awaitable[None]],
        send_progress: Callable[[pb.PrepareResponse], Awaitable[None]],
    ) -> None:
        self._shared = shared
        self._start = start
        self._send_inline = send_inline
        self._send_progress = send_progress
        self._options = json.loads(start.options_json or "{}")
        self._rules = shared.family.media.with_options(self._options)
        # The only units to encode, if the call names any.
        self._asked_for = {*start.wanted_unit_keys, *start.repair_unit_keys}
        self._sources: dict[bytes, Source] = {}
        self._items: list[Source] = []
        self._cached_units: set[bytes] = set()
        self._encoded_units: set[bytes] = set()
        self._seen_units: set[bytes] = set()
        self._seconds: dict[str, float] = {"fetch": 0, "preprocess": 0}
        self._work_s = self._decoding_s = self._decoded_until = 0.0
        # A request queues only as many jobs as there are workers, so another's job comes soon.
        self._worker_slots = asyncio.Semaphore(shared.workers.size)

    async def load(self, urls: memoryview, lease: Lease) -> None:
        """Reads and hashes every file."""
        items = self._start.items
        bounds = pairwise(accumulate((item.url_bytes for item in items), initial=0))
        fetch_slots = asyncio.Semaphore(MAX_FETCHES_PER_REQUEST)

        async def load_one(item: pb.MediaItem, url: memoryview) -> Source:
            async with fetch_slots:
                with _errors_at(item.param):
                    return await self._load(item, url, lease)

        with self._timing("fetch"):
            self._items = await gather(
                load_one(item, urls[begin:end])
                for item, (begin, end) in zip(items, bounds, strict=True)
            )
        text_files.check_size(sum(len(source.file) for source in self._items if source.is_text))

    async def plan(self) -> list[Layout]:
        """Each item's layout, from the cache or else from the file's header."""
        with self._timing("preprocess"):
            keys = list(self._sources)
            entries = self._shared.recent_sources.get(keys)
            stored = await self._shared.store.get_sources(keys)  # which also renews their expiry
            for key, entry in stored.items():
                self._shared.recent_sources.put(key, entry)
            entries |= stored
            for key, entry in entries.items():
                source = self._sources[key]
                source.layout, source.unit_keys = entry.layout, list(entry.unit_keys)
                if not self._asked_for:  # the caller asks again for a unit that is gone
                    source.cached = True
                    self._cached_units.update(entry.unit_keys)
            await gather(self._measure(s) for s in self._sources.values() if s.key not in entries)
        return [source.layout for source in self._items]

    async def encode(self) -> None:
        """Cuts the files that the plan has left, and encodes the units that the cache lacks."""
        shared = self._shared
        pending = [source for source in self._sources.values() if not source.cached]
        num_tokens = sum(source.layout.num_rows for source in pending if not source.keys_only)
        if self._asked_for:  # their request was admitted already, and is not refused now
            in_flight = Budget(await shared.encoders.admit_patiently(self._start.fingerprint))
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
        if not self._asked_for:
            metrics.LOOKUPS.labels("source", "hit").inc(len(self._sources) - len(pending))
            metrics.LOOKUPS.labels("source", "miss").inc(len(pending))
            metrics.LOOKUPS.labels("unit", "hit").inc(len(self._cached_units))
        metrics.LOOKUPS.labels("unit", "miss").inc(len(self._encoded_units))
        keys = pb.PrepareKeys(
            items=[pb.PreparedItem(source_key=s.key, unit_keys=s.unit_keys) for s in self._items],
            encoding_unit_keys=self._encoded_units,
            stage_seconds=self._stage_seconds(pending, began),
        )
        await self._send_progress(pb.PrepareResponse(keys=keys, work_seconds=self._work_s))

    async def _load(self, item: pb.MediaItem, url: memoryview, lease: Lease) -> Source:
        options, start, recipe = self._shared.options, self._start, self._recipe(item)
        max_bytes = options.max_video_bytes if recipe.kind == "video" else options.max_image_bytes
        file = await self._shared.fetcher.read(url, max_bytes, lease)
        how = json.dumps(asdict(recipe), default=repr)  # even its limits may change a page's size
        key = await in_thread_if_large(
            len(file), source_key, start.fingerprint, start.cache_salt, how, file
        )
        if item.expected_source_key and key != item.expected_source_key:
            raise MediaChanged(f"{item.param}: The URL's content changed during the request.")
        if recipe.kind == "document" and file and text_files.is_text(file):
            source = Source(key, item.param, recipe, file, is_text=True)
            source.layout = Layout(("",), (), file_text=text_files.read_text(file, item.pages))
            return source
        recipe = replace(recipe, source_key=key)
        source = self._sources.setdefault(key, Source(key, item.param, recipe, file))
        if item.answered and not self._asked_for:
            source.keys_only = True
        return source

    def _recipe(self, item: pb.MediaItem) -> DecodeOptions:
        options, start = self._shared.options, self._start
        rules = self._rules
        if item.options_json:
            own = self._options | json.loads(item.options_json)
            rules = self._shared.family.media.with_options(own)
        if item.low_detail:
            rules = rules.cheapest()
        if start.fast_resize:
            rules = replace(rules, resizer="fast")
        if item.kind == pb.MEDIA_KIND_VIDEO:
            return DecodeOptions("video", rules, options.max_video_pixels, options.max_video_frames)
        return DecodeOptions(
            "document" if item.kind == pb.MEDIA_KIND_DOCUMENT else "image",
            rules,
            options.max_image_pixels,
            options.max_pages,
            item.pages,
            start.page_break,
        )

    async def _measure(self, source: Source) -> None:
        def take(layout: Layout, _: memoryview) -> None:
            source.layout = layout

        async with self._worker_slots:
            with _errors_at(source.param):
                work_s = await self._shared.workers.run(ProbeJob(source.recipe), source.file, take)
        self._work_s += work_s

    async def _cut(self, source: Source, decoded_ahead: Budget, in_flight: Budget) -> None:
        """Decodes a file, cuts it into units and has them encoded. Of a known file, only the parts
        with a wanted unit are decoded again."""
        start, shared = self._start, self._shared
        whole = DecodeJob(
            source.recipe, source.layout, start.fingerprint, start.cache_salt, source.keys_only
        )
        jobs = dict(whole.split())
        if source.unit_keys and self._asked_for and len(jobs) > 1:
            jobs = {
                first: job
                for first, job in jobs.items()
                if self._asked_for & {*source.unit_keys[first : first + len(job.layout.units)]}
            }
        source.unit_keys = source.unit_keys or [b""] * len(source.layout.units)
        uncut = set(jobs)

        async def note_cut(first: int) -> None:
            uncut.remove(first)
            if not uncut:
                metrics.DECODED.labels(source.recipe.kind).inc()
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
        with _errors_at(source.param):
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

        async with TaskGroup() as look_ups, self._worker_slots:
            began = time.perf_counter()
            work_s = await self._shared.workers.run(job, source.file, take)
            self._work_s += work_s
            self._note_decoding(began)

    async def _must_encode(self, key: bytes, shape: UnitShape) -> bool:
        """True once for each distinct unit that this call has to send to an encoder."""
        if key in self._seen_units or key in self._cached_units:
            return False
        if self._asked_for and key not in self._asked_for:
            return False
        self._seen_units.add(key)  # before any await, so that an identical tile returns above
        repairing = bool(self._start.repair_unit_keys)
        if not repairing and await self._shared.store.present_units({key: self._spec(shape)}):
            self._cached_units.add(key)
            if self._asked_for:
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
                await self._send_inline(key, embedding)
            else:
                await self._announce_ready(key, sum(work))

    async def _announce_ready(self, key: bytes, work_s: float = 0) -> None:
        await self._send_progress(pb.PrepareResponse(ready=key, work_seconds=work_s))

    def _spec(self, shape: UnitShape) -> TensorSpec:
        return TensorSpec(shape.num_rows, self._shared.family.embedding_width, self._start.dtype)

    def _note_decoding(self, began: float) -> None:
        """Adds to the time in which at least one file was being decoded."""
        now = time.perf_counter()
        self._decoding_s += now - max(began, self._decoded_until)
        self._decoded_until = now

    def _stage_seconds(self, pending: Sequence[Source], began: float) -> dict[str, float]:
        """Each stage's duration. Time since `began` counts as encoding, unless spent decoding."""
        encoding_s = time.perf_counter() - began - self._decoding_s if pending else 0
        preprocess_s = self._seconds["preprocess"] + self._decoding_s
        return self._seconds | {"preprocess": preprocess_s, "encode": encoding_s}

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[stage] += time.perf_counter() - began


@contextmanager
def _errors_at(param: str) -> Iterator[None]:
    """Names the request's field, `param`, in any error that its media causes."""
    try:
        yield
    except (InvalidRequest, TooLarge) as error:
        raise error.at(param) from None
