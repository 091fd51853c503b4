import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from chiasm.cache.connection import RedisConnection
from chiasm.cache.store import CacheStore, SourceEntry
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import MIB, CacheSettings
from chiasm.wire.types import Embedding, Layout, TensorSpec, UnitShape
from tests.support.processes import RedisServer

KEY, OTHER = b"k" * 32, b"o" * 32
SPEC = TensorSpec(1500, 1024, "float32")  # six parts, the last one short
ENTRY = SourceEntry(Layout(("<a>\n", "é"), (UnitShape(1, 28, 56, 2),)), (KEY,))


def embedding(seed=0, spec=SPEC):
    return Embedding(spec, memoryview(random.Random(seed).randbytes(spec.num_bytes)))


@asynccontextmanager
async def open_store(url, **options):
    settings = CacheSettings(redis_url=url, **options)
    async with RedisConnection.open(settings) as connection:
        yield CacheStore(connection, settings)


@pytest.fixture
async def store(redis):
    async with open_store(redis.url, redis_timeout=0.5) as opened:
        yield opened


async def eventually_stores(store):
    async with asyncio.timeout(20):
        while not await store.put_unit(KEY, embedding()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert await store.get_units({KEY: SPEC}) == {KEY: embedding()}


async def test_entries_come_back_whole_in_small_parts_that_expire(store, redis):
    assert await store.put_unit(KEY, embedding())
    await store.put_source(OTHER, ENTRY)
    assert await store.get_units({KEY: SPEC, OTHER: SPEC}) == {KEY: embedding()}
    assert await store.present_units({KEY: SPEC, OTHER: SPEC}) == {KEY}
    assert await store.get_sources([KEY, OTHER]) == {OTHER: ENTRY}
    names = redis.client.keys()
    assert len(names) == 8
    assert all(0 < redis.client.ttl(name) <= 3600 for name in names)
    assert max(map(redis.client.strlen, names)) == MIB


async def test_one_evicted_part_makes_a_miss(store, redis):
    await store.put_unit(KEY, embedding())
    redis.client.delete(*redis.client.keys("*:part:*:3"))
    assert await store.present_units({KEY: SPEC}) == set()
    assert await store.get_units({KEY: SPEC}) == {}


@pytest.mark.parametrize("damage", ["flip", "truncate", "retype"])
@pytest.mark.parametrize("pattern", ["*:part:*:2", "*:unit:*"])
async def test_a_damaged_unit_is_a_miss_until_it_is_written_again(store, redis, pattern, damage):
    await store.put_unit(KEY, embedding())
    (name,) = redis.client.keys(pattern)
    value = redis.client.getdel(name)
    if damage == "retype":
        redis.client.lpush(name, value)
    else:
        redis.client.set(name, value[:-1] + (bytes([value[-1] ^ 1]) if damage == "flip" else b""))
    assert await store.get_units({KEY: SPEC}) == {}
    await eventually_stores(store)


async def test_an_entry_under_another_key_or_shape_is_a_miss(store, redis):
    await store.put_unit(KEY, embedding())
    await store.put_source(KEY, ENTRY)
    for name in redis.client.keys(f"*:{KEY.hex()}"):
        redis.client.copy(name, name.replace(KEY.hex().encode(), OTHER.hex().encode()))
    assert await store.get_units({OTHER: SPEC}) == {}
    assert await store.get_sources([OTHER]) == {}
    assert await store.get_units({KEY: TensorSpec(1024, 1500, "float32")}) == {}


async def test_two_writers_of_one_key_never_mix(store):
    versions = [embedding(1), embedding(2)]
    await asyncio.gather(*(store.put_unit(KEY, version) for version in versions))
    assert (await store.get_units({KEY: SPEC}))[KEY] in versions


async def test_an_oversized_entry_is_not_stored(redis):
    async with open_store(redis.url, cache_max_entry_bytes="1MiB") as store:
        assert not await store.put_unit(KEY, embedding())
    redis.client.config_set("maxmemory", "20mb")
    async with open_store(redis.url) as store:
        assert not await store.put_unit(KEY, embedding())
    assert redis.client.dbsize() == 0


async def test_a_frozen_or_dead_redis_is_a_miss_and_caching_resumes(store, redis):
    await store.put_unit(KEY, embedding())
    with redis.frozen():
        assert await store.get_units({KEY: SPEC}) == {}
        assert not await store.put_unit(OTHER, embedding())
    await eventually_stores(store)
    redis.kill()
    assert await store.present_units({KEY: SPEC}) == set()
    assert await store.get_sources([KEY]) == {}
    redis.start()
    await eventually_stores(store)


async def test_a_redis_that_starts_late_is_used(redis):
    redis.kill()
    async with open_store(redis.url) as store:
        assert not await store.put_unit(KEY, embedding())
        redis.start()
        await eventually_stores(store)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"maxmemory": 0}, "set maxmemory "), ({"policy": "noeviction"}, "set maxmemory-policy")],
)
async def test_an_unbounded_redis_is_refused(options, advice):
    with RedisServer(**options) as redis, pytest.raises(StartupError, match=advice):
        async with open_store(redis.url):
            pass


async def test_a_call_ends_when_it_is_cancelled_at_any_step(store):
    async def keep_asking():
        for _ in range(100):
            await store.present_units({KEY: SPEC})

    for num_steps in range(40):
        asking = asyncio.create_task(keep_asking())
        for _ in range(num_steps):
            await asyncio.sleep(0)
        asking.cancel()
        await asyncio.wait([asking])
        assert asking.cancelled(), num_steps
