"""How many tokens of batches an engine's step may take. A live request that arrives must wait for
the step that is under way, so while there are such requests, steps stay short."""

import math

from chiasm.runtime.tenancy import LIVE_MEMORY_S

STEP_SHARE = 0.3  # of a step that reads a live prompt
# Tokens are nearly free until a step takes this much longer than the quickest.
FREE_RATIO = 1.2
GROWTH, SMOOTHING = 1.1, 0.2
DRIFT = 1.001  # by which the quickest step is forgotten, at each step


class Pace:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self._tokens = max_tokens, 1.0
        self._live_at, self._prompt_s, self._quickest_s = -math.inf, 0.0, math.inf

    def allowed(self, now: float) -> int:
        return int(self._tokens) if now - self._live_at < LIVE_MEMORY_S else self._max_tokens

    def note_live_prompt(self, now: float, seconds: float) -> None:
        """Notes a step that has read a live prompt."""
        self._prompt_s += (seconds - self._prompt_s) * (SMOOTHING if self._prompt_s else 1)
        self._live_at = now

    def note_step(self, seconds: float, num_batch_tokens: int) -> None:
        """Notes any other step."""
        self._quickest_s = min(seconds, self._quickest_s * DRIFT)
        target_s = max(STEP_SHARE * self._prompt_s, FREE_RATIO * self._quickest_s)
        if num_batch_tokens and seconds > target_s:
            self._tokens = max(1, min(self._tokens, num_batch_tokens * target_s / seconds))
        elif num_batch_tokens >= int(self._tokens):
            self.widen()

    def widen(self) -> None:
        self._tokens = min(self._max_tokens, self._tokens * GROWTH)
