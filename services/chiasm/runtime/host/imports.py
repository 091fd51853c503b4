"""Makes the import of torch and vLLM quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def large_import() -> Iterator[None]:
    """Keeps the garbage collector away from the objects made in the block, then and afterwards.

    Modules last as long as the process, and scanning them takes a sixth of the time to import vLLM.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
