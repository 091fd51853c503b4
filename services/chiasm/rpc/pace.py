"""How quickly a peer has lately worked."""

import math
import time

MEMORY_S = 30  # what is older counts for a third, so a peer that is avoided gets tried again
ENOUGH_CALLS = 2.5


class Pace:
    def __init__(self) -> None:
        self._calls = self._work = self._seconds = 0.0
        self._at = time.monotonic()

    def record(self, work: float, seconds: float) -> None:
        kept = self._kept() * 0.9  # and each call outweighs those before it
        self._calls = self._calls * kept + 1
        self._work = self._work * kept + work
        self._seconds = self._seconds * kept + seconds
        self._at = time.monotonic()

    @property
    def seconds_per_work(self) -> float | None:
        """None without enough recent calls to go by."""
        return self._seconds / self._work if self._calls * self._kept() >= ENOUGH_CALLS else None

    @property
    def seconds_per_call(self) -> float:
        return self._seconds / (self._calls or 1)

    def _kept(self) -> float:
        return math.exp((self._at - time.monotonic()) / MEMORY_S)
