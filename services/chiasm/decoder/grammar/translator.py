"""Translates structural tags in worker processes, and caches the results."""

import asyncio
import signal
from typing import TypeAlias

from cachetools import LRUCache

from chiasm.decoder.grammar.lark import Grammar, refusal
from chiasm.decoder.grammar.worker import MAX_SECONDS, TOO_LARGE
from chiasm.runtime.budget import Budget, Lease
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import InvalidRequest
from chiasm.runtime.tenancy import current_tenant
from chiasm.runtime.workers import WorkerCrashed, WorkerPool

Outcome: TypeAlias = Grammar | InvalidRequest

NUM_WORKERS = 2  # so that one slow schema holds up no other
CACHE_BYTES = 64 * 2**20
ENTRY_BYTES = 1024  # a cache entry's overhead, added to the length of its text
PROGRAM = "chiasm.decoder.grammar.worker"
TOO_SLOW = f"The schema takes over {MAX_SECONDS} seconds to compile. Lower its limits"


class Translator:
    """A pool of workers, which start when first needed and end when this process does."""

    def __init__(self) -> None:
        self._cache: LRUCache[bytes, Outcome] = LRUCache(CACHE_BYTES, _size)
        self._running: dict[bytes, asyncio.Task[Outcome]] = {}
        self._slots = Budget(NUM_WORKERS)
        self._workers = WorkerPool("schema worker", PROGRAM)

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
        self._workers.close()

    async def _run(self, key: bytes, tag: str, slot: Lease) -> Outcome:
        try:
            outcome = self._cache[key] = await self._ask(tag)
            return outcome
        finally:
            del self._running[key]
            slot.release()

    async def _ask(self, tag: str) -> Outcome:
        grammars: list[Grammar] = []
        with self._workers.worker() as worker:
            try:
                await worker.run(tag, b"", lambda grammar, _: grammars.append(grammar))
            except InvalidRequest as error:
                return error.detached()
            except WorkerCrashed:
                was_slow = worker.process.returncode == -signal.SIGPROF
                return refusal(TOO_SLOW if was_slow else TOO_LARGE)
        return grammars[0]


def _size(outcome: Outcome) -> int:
    if isinstance(outcome, Grammar):
        return ENTRY_BYTES + len(outcome.lark) + sum(map(len, outcome.unenforced))
    return ENTRY_BYTES
