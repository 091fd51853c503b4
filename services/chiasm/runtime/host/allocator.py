"""Hands freed memory back to the system, which glibc otherwise keeps at its high-water mark."""

import ctypes
import functools
import gc
import threading
import time
from collections.abc import Callable

M_ARENA_MAX = -8  # from malloc.h
INTERVAL_S = 1
IDLE_CPU_S = 0.05  # in an interval
WORK_CPU_S = 0.05  # between collections


@functools.cache
def trim_when_idle() -> None:
    """Starts a thread that frees memory when the process idles. A busy one would take it back."""
    libc = ctypes.CDLL(None)
    if trim := getattr(libc, "malloc_trim", None):
        # A trim spares the top of each thread's own arena, which can be tens of MiB.
        libc.mallopt(M_ARENA_MAX, 1)
        threading.Thread(target=_keep_trimming, args=[trim], name="trim", daemon=True).start()


def collect_and_freeze() -> None:
    """For when much has been loaded or dropped. Without freezing, each full collection would walk
    it all and stall streams. What was frozen before may be garbage now."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _keep_trimming(trim: Callable[[int], int]) -> None:
    collected_at = time.process_time()
    while True:
        before = time.process_time()
        time.sleep(INTERVAL_S)
        if time.process_time() - before > IDLE_CPU_S:
            continue
        if before - collected_at > WORK_CPU_S:
            gc.collect()
            collected_at = time.process_time()
        trim(0)  # every time: a request that ends frees its body with next to no work
