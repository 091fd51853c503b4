"""What the stages of one Prepare call have in common."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from chiasm.cache.store import CacheStore
from chiasm.models.family import Family
from chiasm.preprocessor.fetch.fetcher import Fetcher
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.preprocessor.stages.encoders import Encoders
from chiasm.preprocessor.stages.recent_sources import RecentSources
from chiasm.preprocessor.workers.jobs import DecodeOptions
from chiasm.preprocessor.workers.pool import DecodeWorkers
from chiasm.runtime.budget import Budget
from chiasm.runtime.errors import InvalidRequest, TooLarge
from chiasm.wire.types import Layout
from chiasm.wire.v1 import preprocessor_pb2 as pb


@dataclass(frozen=True)
class Resources:
    """What all of a preprocessor's requests share."""

    family: Family
    options: PreprocessorOptions
    fetcher: Fetcher
    store: CacheStore
    workers: DecodeWorkers
    encoders: Encoders
    backlog_tokens: Budget
    pixel_bytes: Budget
    recent_sources: RecentSources = field(default_factory=RecentSources)


@dataclass(eq=False)
class Source:
    """A distinct file under distinct options. A request may show it several times."""

    key: bytes
    param: str
    options: DecodeOptions
    file: bytes
    layout: Layout = field(init=False)
    unit_keys: list[bytes] = field(default_factory=list)
    is_text: bool = False  # it has a layout with its text, and nothing to cut or to cache
    cached: bool = False  # its unit keys are known, and this call need not encode any of them
    keys_only: bool = False  # it is cut for its keys, and encoded only when they are wanted
    is_cut: asyncio.Event = field(default_factory=asyncio.Event)


class Call:
    def __init__(self, shared: Resources, start: pb.PrepareStart) -> None:
        self.shared, self.start = shared, start
        # The only units to encode, if the call names any. Its request was admitted before, then.
        self.asked_for = {*start.wanted_unit_keys, *start.repair_unit_keys}
        # A request queues only as many jobs as there are workers, so another's job comes soon.
        self.worker_slots = asyncio.Semaphore(shared.workers.size)
        self.layout_slots = asyncio.Semaphore(2)  # likewise for an encoder's one measuring thread
        self.stage_seconds: dict[str, float] = {}
        self.work_s = 0.0  # the workers' time, without queueing

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.stage_seconds[stage] = time.perf_counter() - began


def distinct_media(items: Sequence[Source]) -> list[Source]:
    return list(dict.fromkeys(source for source in items if not source.is_text))


@contextmanager
def errors_at(param: str) -> Iterator[None]:
    """Names the request's field, `param`, in any error that its media causes."""
    try:
        yield
    except (InvalidRequest, TooLarge) as error:
        raise error.at(param) from None
