"""An embedding's way from an encoder to an engine's worker, beside a plain copy of its bytes."""

import asyncio
import os
import time

import numpy as np
import uvloop

from benchmarks import ratios
from benchmarks.scale import DTYPE, ROWS, WIDTH
from chiasm.cache.connection import RedisConnection
from chiasm.cache.store import CacheStore
from chiasm.decoder.staging.area import StagingArea
from chiasm.decoder.staging.shared_memory import map_shared
from chiasm.decoder.staging.spans import PromptUnit
from chiasm.runtime.settings import CacheSettings
from chiasm.wire.types import Embedding, TensorSpec
from tests.support.processes import RedisServer

SPEC, ROUNDS = TensorSpec(ROWS, WIDTH, DTYPE), 15
STEPS = ("A plain copy", "Encoder to Redis", "Redis to shared memory", "Into the worker")


async def one_way(store, area, values):
    """The milliseconds of each of the STEPS."""
    key, times = os.urandom(32), [time.perf_counter()]
    unit = PromptUnit(key, key.hex(), SPEC, inline=False, encoding=False)
    values.copy()
    times.append(time.perf_counter())
    assert await store.put_unit(key, Embedding(SPEC, values.data))
    times.append(time.perf_counter())
    with area.hold(unit) as slot:
        assert await area.fill_from_cache(unit, slot)
        times.append(time.perf_counter())
        arrived = np.frombuffer(map_shared(slot.tensor.path, unit.name), np.uint8).copy()
        times.append(time.perf_counter())
    assert np.array_equal(arrived, values)
    await asyncio.sleep(0.05)  # the staged copy is freed meanwhile
    return 1000 * np.diff(times)


async def measure(settings):
    values = np.random.default_rng(0).integers(0, 64, SPEC.num_bytes, np.uint8)
    async with RedisConnection.open(settings) as redis, StagingArea.open(settings) as area:
        store = CacheStore(redis, settings)
        return np.array([await one_way(store, area, values) for _ in range(ROUNDS)])


def main():
    print(ratios.processor())
    with RedisServer(maxmemory="1gb") as redis:  # room for every round, so that none is evicted
        times = uvloop.run(measure(CacheSettings(redis_url=redis.url)))
    ratios.heading(f"{SPEC.num_bytes / 1e6:.0f} MB", "ms")
    for step, column in zip(STEPS, times.T, strict=True):
        print(f"| {step} | {ratios.spread(column)} |")
    share = np.median(times[:, 0] / times[:, 1:].sum(axis=1))
    print(f"\nThe whole way has {share:.0%} of a plain copy's speed.")


if __name__ == "__main__":
    main()
