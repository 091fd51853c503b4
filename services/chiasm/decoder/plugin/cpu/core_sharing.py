"""A CPU engine gives way to the encoders that share its cores, and only while they work."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from chiasm.runtime.host.cores import others_need_cores

POLL_INTERVAL_S = 0.01


class CoreSharing:
    def __init__(self) -> None:
        self._stepping = threading.Event()
        self._rest_until = 0.0
        self._contended = False  # as last seen during a step
        threading.Thread(target=self._watch, name="core-sharing", daemon=True).start()

    @contextmanager
    def step(self, *, reads_a_prompt: bool) -> Iterator[None]:
        """Wraps one step of the model. While others need the cores, a step that only generates
        tokens is followed by a rest of the same length. Reading a prompt is never held back."""
        while not reads_a_prompt and time.monotonic() < self._rest_until and others_need_cores():
            time.sleep(POLL_INTERVAL_S)
        began = time.monotonic()
        self._stepping.set()
        try:
            yield
        finally:
            self._stepping.clear()
            now = time.monotonic()
            rests = self._contended and not reads_a_prompt
            self._rest_until = now + (now - began) if rests else 0

    def _watch(self) -> None:
        """In a thread, since an encoder may begin in the middle of a step."""
        while self._stepping.wait():
            self._contended = others_need_cores()
            if self._contended:
                holder = threading.Thread(target=_stop_spinning_while_needed, daemon=True)
                holder.start()
                holder.join()
            time.sleep(POLL_INTERVAL_S)


def _stop_spinning_while_needed() -> None:
    """GNU OpenMP's spin count is fixed at start, but it does not spin while it has more threads
    than there are CPUs. So this starts an idle team of that size, which ends with this thread.

    Fewer threads would not do: oneDNN keeps the count that each kernel was first run with.
    """
    libraries = ctypes.CDLL(None)  # vLLM preloads torch's OpenMP
    do_nothing = libraries.free  # given NULL
    libraries.GOMP_parallel(do_nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
    while others_need_cores():
        time.sleep(POLL_INTERVAL_S)
