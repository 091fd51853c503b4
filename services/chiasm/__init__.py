"""Chiasm serves vision-language models with each stage as its own service."""

from importlib.metadata import PackageNotFoundError, version

try:
    __version__ = version("chiasm")
except PackageNotFoundError:  # run from a bare source tree
    __version__ = "0"
