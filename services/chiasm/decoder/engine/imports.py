"""The first code that runs in each process that vLLM spawns for a decoder."""

import os
import signal
import sys
import threading
import time

from chiasm.runtime.host.imports import large_import

PARENT_POLL_S = 1
EXIT_ALLOWANCE_S = 5


def run_first_in_children() -> None:
    """Makes this the main module, which multiprocessing runs again in each child that it spawns."""
    sys.modules["__main__"].__spec__ = __spec__


def end_with_parent() -> None:
    """vLLM's engine would outlive a decoder that is killed, and keep its GPUs."""
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(EXIT_ALLOWANCE_S)
    os._exit(1)


if __name__ == "__mp_main__":  # multiprocessing's name for the main module in a child
    end_with_parent()
    with large_import():
        import vllm.v1.engine.core  # noqa: F401
