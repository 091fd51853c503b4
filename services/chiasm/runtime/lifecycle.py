"""Graceful shutdown: counts a service's active requests, and drains them."""

import asyncio
import logging

from chiasm.runtime.concurrency import InFlight
from chiasm.runtime.errors import Unavailable

log = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, role: str) -> None:
        self.role = role
        self.draining = False
        self._active = InFlight()

    def working(self) -> InFlight:
        """Counts a `with` block as a request. Raises Unavailable once draining has begun."""
        if self.draining:
            raise Unavailable(f"The {self.role} is shutting down.")
        return self._active

    async def drain(self, timeout_s: float) -> None:
        self.draining = True
        log.info("draining %d requests", self._active.count)
        try:
            async with asyncio.timeout(timeout_s):
                await self._active.idle.wait()
        except TimeoutError:
            if self._active.count:
                log.warning("cutting %d requests off after %g s", self._active.count, timeout_s)
