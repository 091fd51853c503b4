"""Chiasm serves vision-language models with each stage as its own service."""

from importlib.metadata import PackageNotFoundError, version

from chiasm.local import serve

__all__ = ["__version__", "serve"]

try:
    __version__ = version("chiasm")
except PackageNotFoundError:  # run from a bare source tree
    __version__ = "0"
