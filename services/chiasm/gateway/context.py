"""What the gateway notes of a request as it runs."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from chiasm.gateway import metrics
from chiasm.gateway.result import Result
from chiasm.gateway.stored_files import StoredFiles
from chiasm.gateway.stored_turn import StoredTurn
from chiasm.gateway.tenants import Tenant
from chiasm.runtime.budget import Lease
from chiasm.wire.rpc.pool import NO_OWNER, Owner


@dataclass
class RequestContext:
    """One HTTP request's tenant, the memory that it holds, its timings and its usage."""

    held_bytes: Lease
    arrived: float = field(default_factory=time.perf_counter)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    # Each stage's time without queueing.
    work_seconds: dict[str, float] = field(default_factory=dict)
    num_cached_units: int = 0
    num_encoded_units: int = 0
    num_inline_units: int = 0  # units sent to the decoder through the gateway
    wants_inline: bool = False  # the client asked for every unit to go inline, bypassing Redis
    ignored: Sequence[str] = ()  # the request's hints that this model cannot use
    unenforced: Sequence[str] = ()  # schema keywords that the grammar does not enforce
    num_dropped_turns: int = 0  # by `truncation`
    tenant: Tenant = field(default_factory=Tenant)
    is_batch: bool = False  # a batch waits by design, so it stays out of the times
    files: StoredFiles = field(default_factory=StoredFiles)
    stored_turn: StoredTurn | None = None  # of a request to /v1/responses
    results: list[Result] = field(default_factory=list)  # each prompt's result so far
    pooled_tokens: Counter[str] = field(default_factory=Counter)  # prompt and cached
    owner: Owner = NO_OWNER  # the model and the variant that serve it
    system_fingerprint: str | None = None  # of the weights, from when a decoder is chosen

    def start_over(self) -> None:
        """Forgets the usage of an attempt whose answer nobody gets."""
        self.results.clear()
        self.pooled_tokens.clear()
        self.num_cached_units = self.num_encoded_units = self.num_inline_units = 0

    def spent(self, stage: str, seconds: float) -> None:
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + seconds
        if not self.is_batch:
            metrics.STAGE_SECONDS.labels(stage, *self.owner).observe(seconds)
