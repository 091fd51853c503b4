"""Graceful shutdown: counts a service's active requests, and drains them."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from chiasm.runtime.errors import Unavailable

log = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, role: str) -> None:
        self.role = role
        self.draining = False
        self._num_active = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Counts the block as an active request. Raises Unavailable once draining has begun."""
        if self.draining:
            raise Unavailable(f"The {self.role} is shutting down.")
        self._num_active += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._num_active -= 1
            if not self._num_active:
                self._idle.set()

    async def drain(self, timeout_s: float) -> None:
        self.draining = True
        log.info("draining %d requests", self._num_active)
        try:
            async with asyncio.timeout(timeout_s):
                await self._idle.wait()
        except TimeoutError:
            if self._num_active:
                log.warning("cutting %d requests off after %g s", self._num_active, timeout_s)
