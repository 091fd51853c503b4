"""A worker process's side of `workers.py`. It runs one job at a time, and exits with its parent.

A frame is two lengths, a pickled value and a raw payload. The parent sends a job. The worker sends
what the job yields, and then None or the error that ended the job.
"""

import pickle
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from chiasm.runtime.errors import RequestError

Results: TypeAlias = Iterator[tuple[Any, bytes | memoryview]]

LENGTHS = struct.Struct("<QQ")


def frame_head(value: object, payload_bytes: int) -> bytes:
    pickled = pickle.dumps(value)
    return LENGTHS.pack(len(pickled), payload_bytes) + pickled


def serve_jobs(run: Callable[[Any, bytes], Results]) -> None:
    """`run` takes a job and its payload."""
    # The parent drains on these signals, and needs its workers to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = socket.socket(fileno=int(sys.argv[1]))
    with parent, parent.makefile("rb") as incoming, suppress(ConnectionError):
        while lengths := incoming.read(LENGTHS.size):
            job_bytes, payload_bytes = LENGTHS.unpack(lengths)
            job = pickle.loads(incoming.read(job_bytes))
            try:
                for value, payload in run(job, incoming.read(payload_bytes)):
                    parent.sendall(frame_head(value, len(payload)))
                    parent.sendall(payload)
                parent.sendall(frame_head(None, 0))
            except RequestError as error:
                parent.sendall(frame_head(error, 0))
