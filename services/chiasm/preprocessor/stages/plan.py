"""The second stage: finds each file's layout, in the cache or else in the file's header.

With vLLM's towers the header gives only a size, and an encoder says what that becomes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from chiasm.preprocessor.stages.call import Call, Source, distinct_media, errors_at
from chiasm.preprocessor.workers.jobs import ProbeJob
from chiasm.runtime.concurrency import gather
from chiasm.wire.types import Layout, UnitShape


async def plan(call: Call, items: Sequence[Source]) -> list[Layout]:
    sources = [source for source in distinct_media(items) if not source.cached]
    with call.timing("preprocess"):
        await gather(_probe(call, source) for source in await recall(call, sources))
    return [source.layout for source in items]


async def recall(call: Call, sources: Iterable[Source]) -> list[Source]:
    """Fills in the sources that the cache knows, and returns the others."""
    shared, unknown = call.shared, {source.key: source for source in sources}
    stored = await shared.store.get_sources(list(unknown))  # which also renews their expiry
    remembered = shared.recent_sources.get(key for key in unknown if key not in stored)
    for key, entry in stored.items():
        if not shared.recent_sources.renew(key):
            shared.recent_sources.put(key, entry)
    for key, entry in (remembered | stored).items():
        source = unknown.pop(key)
        source.layout, source.unit_keys = entry.layout, list(entry.unit_keys)
        source.cached = not call.asked_for  # the gateway asks again for a unit that is gone
    return list(unknown.values())


async def _probe(call: Call, source: Source) -> None:
    def take(layout: Layout, _: memoryview) -> None:
        source.layout = layout

    async with call.worker_slots:
        with errors_at(source.param):
            work_s = await call.shared.workers.run(ProbeJob(source.options), source.file, take)
    call.work_s += work_s
    if any(unit.recipe for unit in source.layout.units):
        with errors_at(source.param):
            source.layout = await _measured(call, source.layout)


async def _measured(call: Call, layout: Layout) -> Layout:
    texts, units = list(layout.texts), list[UnitShape]()
    for index, unit in enumerate(layout.units):
        async with call.layout_slots:
            if call.asked_for:
                await call.shared.encoders.admit_again(call.start.fingerprint)
            own = await call.shared.encoders.layout(
                call.start.fingerprint, call.start.cache_salt, unit
            )
        texts[index] += own.texts[0]
        texts[index + 1] = own.texts[1] + texts[index + 1]
        units += own.units
    return replace(layout, texts=tuple(texts), units=tuple(units))
