"""The first code that runs in each process that vLLM spawns for a decoder."""

import sys

from chiasm.imports import large_import


def run_first_in_children() -> None:
    """Makes this the main module, which multiprocessing runs again in each child that it spawns."""
    sys.modules["__main__"].__spec__ = __spec__


if __name__ == "__mp_main__":  # multiprocessing's name for the main module in a child
    with large_import():
        import vllm.v1.engine.core  # noqa: F401
