"""A Redis that fails over, turns slow, or is not quite Redis."""

import asyncio
from pathlib import Path

import pytest
import redis as redis_library
from prometheus_client import REGISTRY

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import free_port
from chiasm.tools.launcher.children import find_redis_server
from tests.cache.test_store import KEY, SPEC, embedding, eventually_stores, open_store
from tests.support.processes import Process, RedisServer, wait_until
from tests.support.proxy import proxy_to

pytestmark = pytest.mark.slow

VALKEY = str(Path(__file__).parents[2] / ".tools/valkey/bin/valkey-server")


def is_up():
    return REGISTRY.get_sample_value("chiasm_cache_up")


async def test_caching_resumes_when_the_primary_is_demoted_and_the_address_moves(redis):
    with RedisServer() as successor, proxy_to(redis.port) as address:
        async with open_store(address.url) as store:
            await eventually_stores(store)
            redis.client.replicaof("127.0.0.1", successor.port)
            assert not await store.put_unit(KEY, embedding(1))
            await asyncio.sleep(1)
            assert not is_up()
            address.target = successor.port
            await eventually_stores(store)
            assert is_up()
            assert successor.client.keys("*:unit:*")


async def test_a_slow_redis_is_bypassed_until_it_is_quick(redis):
    with proxy_to(redis.port) as address:
        async with open_store(address.url) as store, asyncio.timeout(60):
            address.delay_s = 0.4
            while is_up():
                await store.present_units({KEY: SPEC})
            assert not await store.put_unit(KEY, embedding())
            assert not redis.client.keys("*:part:*")
            address.delay_s = 0
            await eventually_stores(store)


async def test_a_call_may_take_as_long_as_the_timeout_says(redis):
    async with open_store(redis.url, redis_timeout=30) as store:
        redis.client.client_pause(11_000)  # longer than two tries with redis-py's own limit
        assert await store.put_unit(KEY, embedding())


async def test_sentinel_names_the_primary_before_and_after_a_failover(tmp_path):
    locked, port = ["--requirepass", "word", "--masterauth", "word"], free_port()
    with (
        RedisServer(*locked, "--repl-diskless-sync-delay", 0, password="word") as first,
        RedisServer(
            *locked, "--replicaof", "127.0.0.1", first.port, "--dir", tmp_path, password="word"
        ) as second,
    ):
        wait_until(lambda: second.client.info("replication")["master_link_status"] == "up")
        (tmp_path / "sentinel.conf").write_text(
            f"port {port}\nbind 127.0.0.1\nrequirepass other\n"
            f"sentinel monitor cache 127.0.0.1 {first.port} 1\nsentinel auth-pass cache word\n"
            "sentinel down-after-milliseconds cache 1000\nsentinel failover-timeout cache 2000\n"
        )
        program = find_redis_server()
        with Process([program, tmp_path / "sentinel.conf", "--sentinel"]) as watching:
            wait_until(lambda: "+slave" in watching.log)
            hosts = f"127.0.0.1:{free_port()},127.0.0.1:{port}"  # the first is down
            url = f"redis+sentinel://:word@{hosts}/cache?sentinel_password=other"
            async with open_store(url) as store:
                await eventually_stores(store)
                first.kill()
                await eventually_stores(store)
            assert second.client.role()[0] == b"master"


async def test_valkey():
    with RedisServer(program=VALKEY) as valkey:
        async with open_store(valkey.url) as store:
            await eventually_stores(store)
        assert "valkey_version" in valkey.client.info()


async def test_a_managed_server_without_getex_config_or_a_visible_limit(caplog):
    hidden = [word for name in ("GETEX", "CONFIG") for word in ("--rename-command", name, "")]
    with RedisServer(*hidden) as redis, proxy_to(redis.port) as address:
        address.edit = lambda reply: reply.replace(b"maxmemory", b"something")
        with pytest.raises(redis_library.ResponseError, match="unknown command"):
            redis.client.getex("a")
        async with open_store(address.url) as store:
            await eventually_stores(store)
    assert "hides its maxmemory" in caplog.text


async def test_a_missing_right_is_named_at_the_start(redis):
    redis.client.execute_command("ACL", "SETUSER", "default", "-expire")
    with pytest.raises(StartupError, match=r"must allow .*expire"):
        async with open_store(redis.url):
            pass
