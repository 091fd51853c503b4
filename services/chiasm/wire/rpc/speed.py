"""A moving average of a peer's speed."""

import math
import time

# A measurement's weight decays by a factor of e in this time, so that a peer which is avoided as
# slow is tried again.
MEMORY_S = 30
# The average counts only while the calls' decayed weights add up to this.
ENOUGH_CALLS = 2.5
DECAY_PER_CALL = 0.9  # so that each call outweighs the one before it


class SpeedAverage:
    def __init__(self) -> None:
        self._calls = self._work = self._seconds = 0.0
        self._recorded_at = time.monotonic()

    def record(self, work: float, seconds: float) -> None:
        kept = self._decay() * DECAY_PER_CALL  # the share of the earlier calls' weight that remains
        self._calls = self._calls * kept + 1
        self._work = self._work * kept + work
        self._seconds = self._seconds * kept + seconds
        self._recorded_at = time.monotonic()

    @property
    def seconds_per_work(self) -> float | None:
        """The average time for a unit of work, or None if there are too few recent calls."""
        return self._seconds / self._work if self._calls * self._decay() >= ENOUGH_CALLS else None

    @property
    def seconds_per_call(self) -> float:
        return self._seconds / (self._calls or 1)

    def _decay(self) -> float:
        return math.exp((self._recorded_at - time.monotonic()) / MEMORY_S)
