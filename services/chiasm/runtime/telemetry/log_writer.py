"""Writes logs to stderr from a thread, so that a stalled reader or a full disk blocks nothing."""

import functools
import logging
import os
import threading
from collections import deque
from io import TextIOBase

from prometheus_client import Counter

DROPPED = Counter("chiasm_log_lines_dropped", "Log lines that could not be written.")

STDERR = 2
MAX_QUEUED_BYTES = 4 * 2**20
# How long `drain` waits for queued lines.
FLUSH_TIMEOUT_S = 1


class LogWriter(TextIOBase):
    encoding = "utf-8"

    def __init__(self) -> None:
        self._queue: deque[bytes] = deque()
        self._num_bytes = 0
        self._changed = threading.Condition()
        self._is_stalled = False
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._num_bytes + len(data) > MAX_QUEUED_BYTES:
                DROPPED.inc()
            else:
                self._queue.append(data)
                self._num_bytes += len(data)
                self._changed.notify_all()
        return len(text)

    def isatty(self) -> bool:
        return os.isatty(STDERR)

    def drain(self) -> None:
        """Waits briefly for queued lines to be written, as before an exit. After one timeout, it
        does not wait again until the queue has emptied."""
        with self._changed:
            if not self._is_stalled:
                self._is_stalled = not self._changed.wait_for(
                    lambda: not self._queue, FLUSH_TIMEOUT_S
                )

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                rest = self._queue[0]
            try:
                while rest:
                    rest = rest[os.write(STDERR, rest) :]
            except OSError:
                DROPPED.inc()
            with self._changed:
                self._num_bytes -= len(self._queue.popleft())
                if not self._queue:
                    self._is_stalled = False
                self._changed.notify_all()


@functools.cache
def log_writer() -> LogWriter:
    return LogWriter()


class LogHandler(logging.Handler):
    def __init__(self, drains_errors: bool = False) -> None:
        """`drains_errors` flushes after each error, for a process that may exit unannounced."""
        super().__init__()
        self._drains_errors = drains_errors

    def emit(self, record: logging.LogRecord) -> None:
        try:
            log_writer().write(self.format(record) + "\n")
        except Exception:  # an unformattable message is reported as the standard handlers do
            self.handleError(record)
        if self._drains_errors and record.levelno >= logging.ERROR:
            log_writer().drain()
