"""The scheduler's claims on staged units, kept in step with the decoder service."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from itertools import count

from chiasm.decoder.plugin import window
from chiasm.decoder.plugin.window import Claim, Demand
from chiasm.decoder.staging.engine_link import ENCODED, ENCODING, SchedulerEnd


class Claims:
    def __init__(self, socket_path: str, capacity: int) -> None:
        self._socket_path = socket_path
        self._capacity = capacity
        self._numbers = count()
        self._tickets: dict[Claim, int] = {}
        self._paths: dict[int, str | None] = {}  # by ticket; None until it is staged
        self._loading: Counter[Claim] = Counter()  # claims that running steps are loading
        self._encoding: dict[int, Claim] = {}  # by ticket, which may have been released since

    def path(self, claim: Claim) -> str | None:
        """Where the unit is, if it is staged. It stays there at least until the next `update`."""
        return self._paths[self._tickets[claim]] if claim in self._tickets else None

    def awaits_encoder(self, request_id: str) -> bool:
        return any(claim.request_id == request_id for claim in self._encoding.values())

    def receive(self, timeout_s: float) -> bool:
        """Reads the service's news, waiting up to `timeout_s` if any is due. Returns whether a unit
        has begun or ended a wait for an encoder, which calls for an `update`."""
        if None not in self._paths.values() and not self._encoding:
            return False
        before = set(self._encoding)
        for ticket, news in self._link.receive(timeout_s):
            if news == ENCODING:
                self._encoding |= {t: claim for claim, t in self._tickets.items() if t == ticket}
                continue
            self._encoding.pop(ticket, None)
            if news != ENCODED and ticket in self._paths:
                self._paths[ticket] = news
        return before != self._encoding.keys()

    def pin(self, claims: Iterable[Claim]) -> None:
        """Keeps these staged until `unpin`, since a failed load kills the engine."""
        self._loading += Counter(claims)

    def unpin(self, claims: Iterable[Claim]) -> None:
        self._loading -= Counter(claims)

    def update(self, demands: Sequence[Demand], in_engine: Container[str]) -> None:
        """Chooses the claims to hold now, and tells the service which to release or stage."""
        unread = {claim for demand in demands for claim in demand.ahead}
        self._encoding = {t: claim for t, claim in self._encoding.items() if claim in unread}
        chosen = window.choose(
            demands,
            self._capacity,
            held=self._tickets,
            loading=self._loading,
            in_engine=in_engine,
            encoding=set(self._encoding.values()),
        )
        messages: list[Sequence[object]] = []
        for claim in self._tickets.keys() - chosen:  # releases go first, to make room
            ticket = self._tickets.pop(claim)
            del self._paths[ticket]
            messages.append(["release", ticket])
        for claim in chosen:
            if claim not in self._tickets:
                ticket = self._tickets[claim] = next(self._numbers)
                self._paths[ticket] = None
                messages.append(["claim", ticket, claim.request_id, claim.name])
        if messages:
            self._link.send(messages)

    def decline(self, request_id: str) -> None:
        """Tells the service that the scheduler has not taken this request."""
        self._link.send([["decline", request_id]])

    @cached_property
    def _link(self) -> SchedulerEnd:
        return SchedulerEnd(self._socket_path)
