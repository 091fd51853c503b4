"""A request that was admitted is not refused later: its calls wait while a pool is full or gone."""

import asyncio
import math
import random
import time

from chiasm.runtime.errors import Overloaded, Unavailable, UpstreamUnavailable

INTERVAL_S = 0.2
GONE_TIMEOUT_S = 5  # how long a pool may have no peer at all


class Retries:
    def __init__(self, role: str, full_timeout_s: float = math.inf) -> None:
        self._role, self._full_timeout_s = role, full_timeout_s
        self._began = time.monotonic()
        self._gone_since: float | None = None

    async def wait_after(self, error: Overloaded | Unavailable) -> None:
        """Sleeps until the next try, or raises UpstreamUnavailable if none should follow."""
        now = time.monotonic()
        if isinstance(error, Overloaded):
            self._gone_since = None
            if now - self._began > self._full_timeout_s:
                raise UpstreamUnavailable(
                    f"Every {self._role}'s queue stayed full for {self._full_timeout_s} seconds."
                ) from None
        else:
            self._gone_since = self._gone_since or now
            if isinstance(error, UpstreamUnavailable) or now - self._gone_since > GONE_TIMEOUT_S:
                raise UpstreamUnavailable(error.message, error.param, error.code) from None
        await asyncio.sleep(INTERVAL_S * random.uniform(0.5, 1.5))
