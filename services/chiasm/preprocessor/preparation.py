"""One request's media: load, plan, encode."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from chiasm.budget import Budget, Hold
from chiasm.cache.keys import source_key
from chiasm.cache.store import CacheStore, SourceEntry
from chiasm.concurrency import gather, off_loop, task_group
from chiasm.errors import InvalidRequest, MediaChanged, TooLarge
from chiasm.models.family import Family
from chiasm.preprocessor import metrics
from chiasm.preprocessor.decoding.jobs import Cut, Measure, Recipe
from chiasm.preprocessor.decoding.pool import WorkerPool
from chiasm.preprocessor.encoders import REQUEST_SHARE, Encoders, Order
from chiasm.preprocessor.fetch import Fetcher
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.units import Embedding, Layout, TensorSpec, UnitShape
from chiasm.v1 import preprocessor_pb2 as pb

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


@dataclass(eq=False)
class Source:
    """A distinct file under distinct options. A request may show it several times."""

    key: bytes
    param: str
    recipe: Recipe
    file: bytes
    layout: Layout = field(init=False)
    unit_keys: list[bytes] = field(default_factory=list)
    cached: bool = False


class Preparation:
    def __init__(
        self,
        shared: Resources,
        start: pb.PrepareStart,
        send_inline: Callable[[bytes, Embedding], Awaitable[None]],
    ) -> None:
        self._shared = shared
        self._start = start
        self._send_inline = send_inline
        self._rules = shared.family.media.with_options(json.loads(start.options_json or "{}"))
        self._repairs = set(start.repair_unit_keys)
        self._sources: dict[bytes, Source] = {}
        self._items: list[Source] = []
        self._cached_units: set[bytes] = set()
        self._encoded_units: set[bytes] = set()
        self._seconds: dict[str, float] = {"fetch": 0, "preprocess": 0, "encode": 0}
        self._decoded_until = 0.0
        # A request queues only as many jobs as there are workers, so another's job comes soon.
        self._worker_turns = asyncio.Semaphore(shared.workers.size)

    async def load(self, urls: memoryview, hold: Hold) -> None:
        """Reads and hashes every file."""
        items = self._start.items
        bounds = pairwise(accumulate((item.url_bytes for item in items), initial=0))
        turns = asyncio.Semaphore(MAX_FETCHES_PER_REQUEST)

        async def load_one(item: pb.MediaItem, url: memoryview) -> Source:
            async with turns:
                with _blaming(item.param):
                    return await self._load(item, url, hold)

        with self._timing("fetch"):
            self._items = await gather(
                load_one(item, urls[begin:end])
                for item, (begin, end) in zip(items, bounds, strict=True)
            )

    async def plan(self) -> list[Layout]:
        """Each item's layout, from the cache or else from the file's header."""
        store = self._shared.store
        with self._timing("preprocess"):
            entries = await store.get_sources(list(self._sources))
            specs = {
                key: self._spec(shape)
                for entry in entries.values()
                for key, shape in zip(entry.unit_keys, entry.layout.units, strict=True)
            }
            present = set() if self._repairs else await store.present_units(specs)
            for key, entry in entries.items():
                source = self._sources[key]
                source.layout = entry.layout
                if present.issuperset(entry.unit_keys):
                    source.cached, source.unit_keys = True, list(entry.unit_keys)
                    self._cached_units.update(entry.unit_keys)
            await gather(self._measure(s) for s in self._sources.values() if s.key not in entries)
        return [source.layout for source in self._items]

    async def encode(self) -> pb.PrepareResult:
        """Decodes the files that the cache cannot vouch for, and encodes the units it lacks."""
        pending = [source for source in self._sources.values() if not source.cached]
        if pending:
            shared = self._shared
            in_flight = Budget(shared.encoders.admit(self._start.fingerprint))
            decoded_ahead = Budget(int(shared.pixel_bytes.capacity * REQUEST_SHARE))
            num_tokens = sum(source.layout.num_rows for source in pending)
            most = int(shared.backlog_tokens.capacity * REQUEST_SHARE)
            # A repair belongs to a request that was admitted already.
            with shared.backlog_tokens.take(0 if self._repairs else min(num_tokens, most)):
                began = time.perf_counter()
                await gather(self._cut(source, decoded_ahead, in_flight) for source in pending)
                self._seconds["encode"] += time.perf_counter() - began
        metrics.LOOKUPS.labels("source", "hit").inc(len(self._sources) - len(pending))
        metrics.LOOKUPS.labels("source", "miss").inc(len(pending))
        metrics.LOOKUPS.labels("unit", "hit").inc(len(self._cached_units))
        metrics.LOOKUPS.labels("unit", "miss").inc(len(self._encoded_units))
        return pb.PrepareResult(
            items=[pb.PreparedItem(source_key=s.key, unit_keys=s.unit_keys) for s in self._items],
            num_cached_units=len(self._cached_units),
            num_encoded_units=len(self._encoded_units),
            stage_seconds=self._seconds,
        )

    async def _load(self, item: pb.MediaItem, url: memoryview, hold: Hold) -> Source:
        options, start = self._shared.options, self._start
        rules = self._rules.cheapest() if item.low_detail else self._rules
        recipe, max_bytes = (
            Recipe("image", rules, options.max_image_pixels),
            options.max_image_bytes,
        )
        if item.kind == pb.MEDIA_KIND_VIDEO:
            recipe = Recipe("video", rules, options.max_video_pixels, options.max_video_frames)
            max_bytes = options.max_video_bytes
        file = await self._shared.fetcher.read(url, max_bytes, hold)
        how = f"{recipe.kind} {rules.identity}"
        key = await off_loop(len(file), source_key, start.fingerprint, start.cache_salt, how, file)
        if item.expected_source_key and key != item.expected_source_key:
            raise MediaChanged(f"{item.param}: The URL's content changed during the request.")
        return self._sources.setdefault(key, Source(key, item.param, recipe, file))

    async def _measure(self, source: Source) -> None:
        def take(layout: Layout, _: memoryview) -> None:
            source.layout = layout

        async with self._worker_turns:
            with _blaming(source.param):
                await self._shared.workers.run(Measure(source.recipe), source.file, take)

    async def _cut(self, source: Source, decoded_ahead: Budget, in_flight: Budget) -> None:
        """Each unit sets off for an encoder as soon as the worker has cut it."""
        shared, start, shapes = self._shared, self._start, source.layout.units
        job = Cut(source.recipe, source.layout, start.fingerprint, start.cache_salt)
        num_bytes = sum(shape.num_bytes for shape in shapes)
        with (
            _blaming(source.param),
            await decoded_ahead.wait_for(min(num_bytes, decoded_ahead.capacity)),
            await shared.pixel_bytes.wait_for(num_bytes),
        ):
            async with task_group() as units:

                def take(key: bytes, pixels: memoryview) -> None:
                    shape = shapes[len(source.unit_keys)]
                    source.unit_keys.append(key)
                    units.create_task(self._encode(key, shape, pixels, in_flight))

                async with self._worker_turns:
                    began = time.perf_counter()
                    await shared.workers.run(job, source.file, take)
                self._note_decoding(began)
                metrics.DECODED.labels(source.recipe.kind).inc()
        await shared.store.put_source(source.key, SourceEntry(source.layout, (*source.unit_keys,)))

    async def _encode(
        self, key: bytes, shape: UnitShape, pixels: memoryview, in_flight: Budget
    ) -> None:
        spec = self._spec(shape)
        if key in self._cached_units or key in self._encoded_units:
            return
        if self._repairs and key not in self._repairs:
            return
        self._encoded_units.add(key)  # before any wait, so that an equal tile stops above
        if not self._repairs and await self._shared.store.present_units({key: spec}):
            self._encoded_units.remove(key)
            self._cached_units.add(key)
            return
        order = Order(self._start.fingerprint, key, shape, spec, pixels, bool(self._repairs))
        with await in_flight.wait_for(min(shape.num_bytes + spec.num_bytes, in_flight.capacity)):
            if embedding := await self._shared.encoders.encode(order):
                await self._send_inline(key, embedding)

    def _spec(self, shape: UnitShape) -> TensorSpec:
        return TensorSpec(shape.num_rows, self._shared.family.embedding_width, self._start.dtype)

    def _note_decoding(self, began: float) -> None:
        """Moves the time in which some file was being decoded from "encode" to "preprocess"."""
        now = time.perf_counter()
        seconds, self._decoded_until = now - max(began, self._decoded_until), now
        self._seconds["preprocess"] += seconds
        self._seconds["encode"] -= seconds

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[stage] += time.perf_counter() - began


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (InvalidRequest, TooLarge) as error:
        raise error.at(param) from None
