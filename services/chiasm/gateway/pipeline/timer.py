"""Times and counts one Generate call's tokens, for the metrics and for the choice of decoders."""

import time

from chiasm.gateway import metrics
from chiasm.gateway.result import Result
from chiasm.wire.rpc.peer import Peer
from chiasm.wire.rpc.pool import Owner


class TokenTimer:
    def __init__(self, owner: Owner, *, is_timed: bool) -> None:
        self._is_timed = is_timed
        self._owner, self._gaps = owner, metrics.INTER_TOKEN_SECONDS.labels(*owner)
        self.has_begun = False
        self._heard_at: dict[int, float] = {}  # when each choice's last tokens arrived
        self._first_at = self._waited_s = 0.0

    def note(self, choice: int, asked_at: float) -> None:
        """Notes tokens that have arrived now, for a read that began at `asked_at`."""
        now = time.perf_counter()
        if self.has_begun:
            self._waited_s += now - asked_at
        else:
            self.has_begun, self._first_at = True, now
        if self._is_timed and choice in self._heard_at:
            self._gaps.observe(now - self._heard_at[choice])
        self._heard_at[choice] = now

    def finish(self, result: Result, decoder: Peer) -> None:
        num_steps = max(len(choice.token_ids) for choice in result.choices) - 1
        # Record the decoder's speed only if we mostly waited for it, and not for a slow client.
        has_waited = self._waited_s > (max(self._heard_at.values()) - self._first_at) / 2
        if self._is_timed and num_steps > 0 and has_waited:
            decoder.speed.record(num_steps, self._waited_s)
        metrics.TOKENS.labels("prompt", *self._owner).inc(len(result.prompt_token_ids))
        metrics.TOKENS.labels("cached", *self._owner).inc(result.num_cached_tokens)
        metrics.TOKENS.labels("completion", *self._owner).inc(result.num_completion_tokens)
