"""A worker process. It runs one job at a time, and exits when its parent's socket closes.

A frame is two lengths, a pickled value and a raw payload. The parent sends (job, file). The worker
sends what the job yields, then None, or the error that ended the job.
"""

import pickle
import signal
import socket
import struct
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from chiasm.preprocessor.workers.jobs import DecodeJob, ProbeJob
from chiasm.runtime.errors import InvalidRequest, RequestError
from chiasm.runtime.host.allocator import trim_when_idle
from chiasm.runtime.host.cores import needing_cores

LENGTHS = struct.Struct("<QQ")


def frame_head(value: object, payload_bytes: int) -> bytes:
    pickled = pickle.dumps(value)
    return LENGTHS.pack(len(pickled), payload_bytes) + pickled


def _results(job: ProbeJob | DecodeJob, file: bytes) -> Iterator[tuple[Any, bytes | memoryview]]:
    kind = job.options.kind
    try:
        yield from job(file)
    except RequestError as error:
        yield error, b""
    except MemoryError:
        yield InvalidRequest(f"The {kind} needs too much memory.", code=f"invalid_{kind}"), b""
    except Exception as error:  # decoders raise nearly anything for a damaged file
        if _is_our_fault(error):
            sys.excepthook(*sys.exc_info())
            yield RequestError(f"The {kind} could not be read; see the preprocessor's log."), b""
            return
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:120]
        yield InvalidRequest(f"The {kind} is damaged: {reason}.", code=f"invalid_{kind}"), b""
    else:
        yield None, b""


def _is_our_fault(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_our_code = frame.f_globals["__name__"].startswith("chiasm.")
    bugs = (AssertionError, AttributeError, NameError, TypeError)
    return isinstance(error, ImportError) or (in_our_code and isinstance(error, bugs))


def main(descriptor: int) -> None:
    # The parent drains on these signals, and needs its workers to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # Pillow's are about clients' files
    trim_when_idle()
    parent = socket.socket(fileno=descriptor)
    with parent, parent.makefile("rb") as incoming, suppress(ConnectionError):
        while lengths := incoming.read(LENGTHS.size):
            job_bytes, file_bytes = LENGTHS.unpack(lengths)
            job = pickle.loads(incoming.read(job_bytes))
            with needing_cores():
                for value, payload in _results(job, incoming.read(file_bytes)):
                    parent.sendall(frame_head(value, len(payload)))
                    parent.sendall(payload)


if __name__ == "__main__":
    main(int(sys.argv[1]))
