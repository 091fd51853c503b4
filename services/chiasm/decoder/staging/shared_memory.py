"""An embedding in memory that the engine's workers can map.

It is an anonymous file (memfd), which they open through /proc. A file in /dev/shm would outlive a
killed decoder, and would compete with vLLM's own queues for a mount that is often small.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from chiasm.runtime.errors import RequestError, Unavailable
from chiasm.runtime.settings import MIB
from chiasm.wire.types import DTYPE_BYTES, TensorSpec

# A value with all of these bits set is infinite or NaN.
EXPONENT_BITS = {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}


def open_files_folder() -> str:
    """Where another process of this user finds this one's open files."""
    return os.path.realpath("/proc/self/fd")


class SharedTensor:
    """One embedding's memfd. Its methods copy or scan it, so they run on the staging thread."""

    def __init__(self, name: str, spec: TensorSpec) -> None:
        self.spec = spec
        with _memory_errors():
            self._file = open(os.memfd_create(_file_name(name)), "r+b", 0)  # noqa: SIM115
        self.path = f"{open_files_folder()}/{self._file.fileno()}"

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        with _memory_errors():
            while rest:  # a short write means that memory ran out, and the next write raises
                rest = rest[self._file.write(rest) :]

    def write_at(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        self.append(data)

    def check_finite(self) -> None:
        """Refuses NaN and infinity, to which vLLM would answer with token 0 for ever."""
        self._file.seek(0)
        bits, words = EXPONENT_BITS[self.spec.dtype], f"<u{DTYPE_BYTES[self.spec.dtype]}"
        while data := self._file.read(MIB):
            if (np.frombuffer(data, words) & bits).max() == bits:
                raise RequestError("An embedding is not finite.", code="non_finite_embedding")

    @property
    def is_closed(self) -> bool:
        return self._file.closed

    def close(self) -> None:
        self._file.close()


def map_shared(path: str, name: str) -> mmap.mmap:
    """A private view of a staged embedding, for a worker."""
    with open(path, "rb") as file:
        # The numbers of closed files are used again, so a stale path could name another tensor.
        if _file_name(name) not in os.readlink(f"/proc/self/fd/{file.fileno()}"):
            raise RuntimeError(f"{path} does not hold the embedding {name}")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _file_name(name: str) -> str:
    return f"chiasm-{name[-200:]}"  # a memfd's name has at most 249 bytes


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"The decoder cannot stage an embedding: {error.strerror}.") from None
