"""Translates structural tags in worker processes, and caches the results."""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from typing import TypeAlias

from cachetools import LRUCache

from chiasm.cache.keys import digest
from chiasm.decoder.grammar import worker
from chiasm.decoder.grammar.lark import Grammar, refusal
from chiasm.runtime.budget import Budget, Lease
from chiasm.runtime.errors import InvalidRequest, Unavailable
from chiasm.runtime.tenancy import current_tenant

Outcome: TypeAlias = Grammar | InvalidRequest

NUM_WORKERS = 2  # so that one slow schema holds up no other
CACHE_BYTES = 64 * 2**20
ENTRY_BYTES = 1024  # a cache entry's overhead, added to the length of its text
MAX_LINE_BYTES = 8 * 2**20
TOO_SLOW = f"The schema takes over {worker.MAX_SECONDS} seconds to compile. Lower its limits"
TOO_LARGE = "The schema is too large or too deeply nested to compile"


class Translator:
    """A pool of workers, which start when first needed and end when this process does."""

    def __init__(self) -> None:
        self._cache: LRUCache[bytes, Outcome] = LRUCache(CACHE_BYTES, _size)
        self._running: dict[bytes, asyncio.Task[Outcome]] = {}
        self._slots = Budget(NUM_WORKERS)
        self._idle: list[Process] = []

    async def translate(self, tag: str) -> Grammar:
        """The tag's grammar. Raises InvalidRequest."""
        # The key holds the tenant, since a fast cache hit would reveal another tenant's schemas.
        key = digest(current_tenant.get().name, tag)
        if key not in self._cache and key not in self._running:
            # Wait for a worker before starting the task, so a cancelled caller leaves no work.
            slot = await self._slots.wait_for(1)
            if key in self._cache or key in self._running:
                slot.release()
            else:
                self._running[key] = asyncio.create_task(self._run(key, tag, slot))
        running = self._running.get(key)
        outcome = await asyncio.shield(running) if running else self._cache[key]
        if isinstance(outcome, InvalidRequest):
            raise outcome.detached()
        return outcome

    async def close(self) -> None:
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        while self._idle:
            await _end(self._idle.pop())

    async def _run(self, key: bytes, tag: str, slot: Lease) -> Outcome:
        try:
            outcome = self._cache[key] = await self._ask(tag)
            return outcome
        finally:
            del self._running[key]
            slot.release()

    async def _ask(self, tag: str) -> Outcome:
        self._idle = [process for process in self._idle if process.returncode is None]
        process = self._idle.pop() if self._idle else await _start()
        assert process.stdin
        assert process.stdout
        line = b""
        with suppress(ConnectionError, ValueError):  # ValueError: the line is over the limit
            process.stdin.write(f"{json.dumps(tag)}\n".encode())
            line = await process.stdout.readline()
        if not line.endswith(b"\n"):
            killed = process.stdout.at_eof() and await process.wait() == -signal.SIGKILL
            await _end(process)
            if killed:  # SIGKILL comes from outside, so the schema is not to blame
                raise Unavailable("The process that compiles schemas was killed.")
            return refusal(TOO_SLOW if process.returncode == -signal.SIGPROF else TOO_LARGE)
        self._idle.append(process)
        reply = json.loads(line)
        if grammar := reply.get("grammar"):
            return Grammar(grammar["lark"], tuple(grammar["unenforced"]))
        return InvalidRequest(*reply["refusal"])


async def _start() -> Process:
    command = [sys.executable, "-P", "-m", worker.__name__]
    return await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=MAX_LINE_BYTES
    )


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()


def _size(outcome: Outcome) -> int:
    if isinstance(outcome, Grammar):
        return ENTRY_BYTES + len(outcome.lark) + sum(map(len, outcome.unenforced))
    return ENTRY_BYTES
