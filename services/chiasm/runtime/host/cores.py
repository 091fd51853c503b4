"""How processes that share CPU cores tell an engine that they need them.

`chiasm serve` names a lock file when its CPU engines share cores with its encoders. An encoder or
a media worker locks one byte of it while it computes, and the kernel unlocks that if it dies.
"""

import fcntl
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from chiasm.runtime.host.machine import num_cores

LOCK_FILE = "CHIASM_CORES_LOCK"  # the variable that names the file
# How many times an idle OpenMP thread polls for work before it sleeps. OpenMP's own count is the
# quicker by up to a third alone, and makes a token take eight times as long beside other work.
SHORT_SPIN, LONG_SPIN = "10000", "300000"

_outermost = threading.Lock()  # the end of a block within another must not unlock the byte


def tune_cpu_libraries(spin: str = SHORT_SPIN) -> None:
    """Sets the variables that the operator has not. Call it before torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", spin)
    # oneDNN compiles kernels for each batch size. It and torch would each keep hundreds of MiB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def use_threads(count: int | None) -> None:
    """For a torch that is yet to be imported, here or in a child. None is one for each core.

    `torch.set_num_threads` would also stop MKL from choosing fewer, which slows attention.
    """
    os.environ["OMP_NUM_THREADS"] = str(count or num_cores())


def cores_are_shared() -> bool:
    return LOCK_FILE in os.environ


@contextmanager
def needing_cores() -> Iterator[None]:
    """Engines give way while this block runs. It never waits: each process has its own byte."""
    if not cores_are_shared() or not _outermost.acquire(blocking=False):
        yield
        return
    fcntl.lockf(_lock_file(), fcntl.LOCK_EX, 1, os.getpid())
    try:
        yield
    finally:
        _outermost.release()
        fcntl.lockf(_lock_file(), fcntl.LOCK_UN, 1, os.getpid())


def others_need_cores() -> bool:
    try:
        os.lockf(_lock_file(), os.F_TEST, 0)
    except (PermissionError, BlockingIOError):  # POSIX allows either for a locked file
        return True
    return False


@functools.cache
def _lock_file() -> int:
    return os.open(os.environ[LOCK_FILE], os.O_RDWR | os.O_CREAT, 0o600)
