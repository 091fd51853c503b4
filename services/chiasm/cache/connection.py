"""A Redis connection that reports every fault as CacheDown, and reconnects by itself."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

from prometheus_client import Counter, Gauge
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import (
    AuthenticationError,
    NoPermissionError,
    OutOfMemoryError,
    RedisClusterException,
    RedisError,
    ResponseError,
)

from chiasm.cache import sentinel
from chiasm.runtime.budget import Budget
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import StartupError
from chiasm.runtime.settings import MIB, CacheSettings

log = logging.getLogger(__name__)

UP = Gauge("chiasm_cache_up", "1 while this process is using Redis.")
FAULTS = Counter("chiasm_cache_faults", "Redis calls that failed or timed out.")

Client: TypeAlias = Redis | RedisCluster
Command: TypeAlias = tuple[str | bytes | memoryview | int, ...]

# Bounds the reply buffers that this process can make Redis hold.
MAX_CONCURRENT_CALLS = 8
RECONNECT_INTERVAL_S = 0.5
RECHECK_INTERVAL_S = 30
# An image takes several calls, so a Redis slower than this per call costs more than it saves.
SLOW_S = 0.25
PROBE, PROBE_TRIES = "chiasm:probe", 3
HIDDEN_MAXMEMORY = 2**62  # assumed when a managed server does not report maxmemory
FAULT_TYPES = (RedisError, RedisClusterException, OSError, TimeoutError)


class CacheDown(Exception):
    """Redis cannot be used just now."""


class RedisConnection:
    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._client: Client | None = None
        self._calls = Budget(MAX_CONCURRENT_CALLS)
        self._failed = False
        self._check_now = asyncio.Event()
        self._slow_s = max(SLOW_S, settings.redis_timeout / 8)
        self.maxmemory = 0  # the smallest node's limit in bytes; 0 until connected

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: CacheSettings) -> AsyncIterator["RedisConnection"]:
        """Raises StartupError for a misconfigured Redis. One that is down is retried later."""
        connection = cls(settings)
        if settings.redis_url is None:
            yield connection
            return
        try:
            await connection._connect()
        except FAULT_TYPES as error:
            connection._fail(error)
        try:
            async with in_background(connection._keep_connected()):
                yield connection
        finally:
            await connection._disconnect()

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        """Pipelines the commands. One that Redis refuses has an exception as its result."""
        if not commands:
            return []
        with await self._calls.wait_for(1):
            client, began = self._client, time.monotonic()
            if client is None or self._failed:
                raise CacheDown
            try:
                return await self._pipeline(client, commands)
            except FAULT_TYPES as error:
                if client is self._client:
                    self._fail(error)
                raise CacheDown from error
            finally:
                if time.monotonic() - began > self._slow_s:
                    self._check_now.set()

    async def read(self, names: Sequence[str], ttl_s: int) -> list[Any]:
        """Gets the values and renews their expiry, without GETEX, which some servers lack."""
        pairs = [command for n in names for command in (("GET", n), ("EXPIRE", n, ttl_s))]
        return (await self.run(pairs))[::2]

    async def _pipeline(self, client: Client, commands: Sequence[Command]) -> list[Any]:
        async with asyncio.timeout(self._settings.redis_timeout):
            pipeline: Any = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            replies = list(await pipeline.execute(raise_on_error=False))
        for reply in replies:
            # A full cache or a key of the wrong type affects one entry. Any other error means that
            # the server is unusable, as when a primary has become a replica.
            affects_one_entry = isinstance(reply, OutOfMemoryError) or (
                isinstance(reply, ResponseError) and "WRONGTYPE" in str(reply)
            )
            if isinstance(reply, RedisError) and not affects_one_entry:
                raise reply
        return replies

    def _fail(self, error: BaseException) -> None:
        FAULTS.inc()
        UP.set(0)
        if not self._failed:
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            log.warning("Redis cannot be used, so embeddings travel inline for now: %s", reason)
        self._failed = True
        self._check_now.set()

    async def _keep_connected(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RECHECK_INTERVAL_S):
                    await self._check_now.wait()
            self._check_now.clear()
            try:
                if self._client is None or self._failed:
                    await self._disconnect()
                    await self._connect()
                    log.info("Redis is in use again")
                else:
                    await self._check(self._client)
            except StartupError as error:
                log.error("not using Redis: %s", error)
                await self._disconnect()
                await asyncio.sleep(RECHECK_INTERVAL_S)
                self._check_now.set()
            except FAULT_TYPES as error:
                self._fail(error)
                await asyncio.sleep(RECONNECT_INTERVAL_S)

    async def _connect(self) -> None:
        url = await self._url()
        client: Client = Redis.from_url(url, **self._options())
        try:
            async with asyncio.timeout(self._settings.redis_timeout):
                if (await client.info("cluster")).get("cluster_enabled"):
                    await client.aclose()
                    client = RedisCluster.from_url(url, **self._options())
                    await client.initialize()
            await self._check(client)
        except BaseException as error:
            await client.aclose()
            if isinstance(error, AuthenticationError):
                raise StartupError("Redis refused the password; set --redis-password") from None
            if isinstance(error, NoPermissionError) or "unknown command" in str(error):
                needed = "INFO, and GET, SET and EXPIRE on chiasm:*"
                raise StartupError(f"Redis must allow {needed}: {error}") from None
            raise
        self._client, self._failed = client, False
        UP.set(1)

    async def _check(self, client: Client) -> None:
        """Checks that Redis has a memory limit and accepts writes quickly. One quick try of several
        is enough, since a slow one may be due to this process."""
        await self._check_bound(client)
        probe: list[Command] = [("SET", PROBE, 1, "EX", 1), ("GET", PROBE), ("EXPIRE", PROBE, 0)]
        for _ in range(PROBE_TRIES):
            began = time.monotonic()
            await self._pipeline(client, probe)
            if time.monotonic() - began < self._slow_s:
                return
        raise TimeoutError(f"its smallest call takes over {self._slow_s:g} seconds")

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        UP.set(0)
        if client is not None:
            with suppress(*FAULT_TYPES):
                async with asyncio.timeout(self._settings.redis_timeout):
                    await client.aclose()

    async def _check_bound(self, client: Client) -> None:
        # The limit is read with INFO, since managed services disable CONFIG GET.
        async with asyncio.timeout(self._settings.redis_timeout):
            if isinstance(client, RedisCluster):
                nodes = [
                    await client.info("memory", target_nodes=node)
                    for node in client.get_primaries()
                ]
            else:
                nodes = [await client.info("memory")]
        for node in nodes:
            if node.get("maxmemory") == 0:
                raise StartupError(
                    "Redis has no memory limit; set maxmemory (for example to 1gb) "
                    "and maxmemory-policy to allkeys-lru"
                )
            if node.get("maxmemory_policy") == "noeviction":
                raise StartupError("Redis never evicts; set maxmemory-policy to allkeys-lru")
        smallest = min(int(node.get("maxmemory", HIDDEN_MAXMEMORY)) for node in nodes)
        if smallest == HIDDEN_MAXMEMORY and self.maxmemory != HIDDEN_MAXMEMORY:  # warn once
            log.warning("Redis hides its maxmemory; make sure that it has a limit, and evicts")
        self.maxmemory = smallest

    async def _url(self) -> str:
        assert self._settings.redis_url is not None
        url = self._settings.redis_url.get_secret_value()
        if url.startswith(sentinel.SCHEMES):
            url = await sentinel.primary_url(url, self._settings.redis_timeout)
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
            # Each call has our timeout. redis-py's would cut that to 5 s, and sends through
            # asyncio.wait_for, which can swallow a cancellation on Python 3.11.
            "socket_timeout": None,
            "socket_connect_timeout": self._settings.redis_timeout,
            "socket_read_size": MIB,  # the default takes 32 reads for each part of an embedding
        }
