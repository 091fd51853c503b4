"""A Redis connection that turns every fault into a miss, and mends itself."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

from prometheus_client import Counter, Gauge
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisClusterException, RedisError

from chiasm.concurrency import in_background
from chiasm.errors import StartupError
from chiasm.settings import MIB, CacheSettings

log = logging.getLogger(__name__)

UP = Gauge("chiasm_cache_up", "1 while this process is using Redis.")
FAULTS = Counter("chiasm_cache_faults", "Redis calls that failed or timed out.")

Command: TypeAlias = tuple[str | bytes | memoryview | int, ...]

# Bounds the reply buffers that this process can make Redis hold.
MAX_CONCURRENT_CALLS = 8
RECONNECT_INTERVAL_S = 0.5
RECHECK_INTERVAL_S = 30
FAULT_TYPES = (RedisError, RedisClusterException, OSError, TimeoutError)


class CacheDown(Exception):
    """Redis cannot be used just now."""


class RedisConnection:
    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._client: Redis | RedisCluster | None = None
        self._calls = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        self._failed = asyncio.Event()
        self.maxmemory = 0  # of the smallest node; 0 until connected

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: CacheSettings) -> AsyncIterator["RedisConnection"]:
        """Refuses a Redis that is set up wrongly. One that is only down is waited for."""
        connection = cls(settings)
        if settings.redis_url is None:
            yield connection
            return
        try:
            await connection._connect()
        except FAULT_TYPES as error:
            log.warning("Redis is unreachable, so embeddings travel inline for now: %r", error)
            connection._failed.set()
        try:
            async with in_background(connection._keep_connected()):
                yield connection
        finally:
            await connection._disconnect()

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        """Pipelines the commands. One that Redis refuses has an exception as its result."""
        if not commands:
            return []
        async with self._calls:
            client = self._client
            if client is None or self._failed.is_set():
                raise CacheDown
            try:
                async with asyncio.timeout(self._settings.redis_timeout):
                    pipeline: Any = client.pipeline(transaction=False)
                    for command in commands:
                        pipeline.execute_command(*command)
                    return list(await pipeline.execute(raise_on_error=False))
            except FAULT_TYPES as error:
                FAULTS.inc()
                if client is self._client and not self._failed.is_set():
                    log.warning("Redis failed, so embeddings travel inline for now: %r", error)
                    self._failed.set()
                raise CacheDown from error

    async def _keep_connected(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._failed.wait(), RECHECK_INTERVAL_S)
            try:
                if self._client is None or self._failed.is_set():
                    await self._disconnect()
                    await self._connect()
                    log.info("Redis is in use again")
                else:
                    await self._check_bound(self._client)
            except StartupError as error:
                log.error("not using Redis: %s", error)
                await self._disconnect()
                await asyncio.sleep(RECHECK_INTERVAL_S)
                self._failed.set()
            except FAULT_TYPES:
                self._failed.set()
                await asyncio.sleep(RECONNECT_INTERVAL_S)

    async def _connect(self) -> None:
        client: Redis | RedisCluster = Redis.from_url(self._url(), **self._options())
        try:
            async with asyncio.timeout(self._settings.redis_timeout):
                if (await client.info("cluster")).get("cluster_enabled"):
                    await client.aclose()
                    client = RedisCluster.from_url(self._url(), **self._options())
                    await client.initialize()
            await self._check_bound(client)
        except BaseException as error:
            await client.aclose()
            if isinstance(error, AuthenticationError):
                raise StartupError("Redis refused the password; set --redis-password") from None
            raise
        self._client = client
        self._failed.clear()
        UP.set(1)

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        UP.set(0)
        if client is not None:
            with suppress(*FAULT_TYPES):
                await asyncio.wait_for(client.aclose(), self._settings.redis_timeout)

    async def _check_bound(self, client: Redis | RedisCluster) -> None:
        # INFO, not CONFIG GET, which managed services disable.
        async with asyncio.timeout(self._settings.redis_timeout):
            if isinstance(client, RedisCluster):
                nodes = [
                    await client.info("memory", target_nodes=node)
                    for node in client.get_primaries()
                ]
            else:
                nodes = [await client.info("memory")]
        for node in nodes:
            if not node.get("maxmemory"):
                raise StartupError(
                    "Redis has no memory limit; set maxmemory (for example to 1gb) "
                    "and maxmemory-policy to allkeys-lru"
                )
            if node.get("maxmemory_policy") == "noeviction":
                raise StartupError("Redis never evicts; set maxmemory-policy to allkeys-lru")
        self.maxmemory = min(int(node["maxmemory"]) for node in nodes)

    def _url(self) -> str:
        assert self._settings.redis_url is not None
        url = self._settings.redis_url.get_secret_value()
        try:
            parse_url(url)
        except ValueError:
            raise StartupError("--redis-url must look like redis://HOST:PORT") from None
        return url

    def _options(self) -> dict[str, Any]:
        password = self._settings.redis_password
        return {
            "password": password.get_secret_value() if password else None,
            # One retry replaces a pooled connection that a restart of Redis has closed.
            "retry": Retry(NoBackoff(), 1),
            "socket_read_size": MIB,  # the default takes 32 reads for each part of an embedding
        }
