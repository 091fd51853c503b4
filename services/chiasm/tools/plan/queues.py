"""Queueing formulas, for Poisson arrivals and work that takes a fixed time."""

import math

TAIL = 0.01  # the share of requests that may wait longer


def erlang_c(servers: int, load: float) -> float:
    """The chance of having to wait. `load` is the number of servers that the work keeps busy."""
    blocked = 1.0
    for count in range(1, servers + 1):
        blocked = load * blocked / (count + load * blocked)
    return blocked / (1 - load / servers * (1 - blocked))


def tail_wait_s(rate: float, work_s: float, servers: int = 1) -> float:
    """The 99th percentile of the wait in an M/D/c queue, by the usual rule that it is half of an
    M/M/c queue's."""
    if (load := rate * work_s) >= servers:
        return math.inf
    if not load or (chance := erlang_c(servers, load)) <= TAIL:
        return 0
    return work_s * math.log(chance / TAIL) / (2 * (servers - load))
