"""Chiasm serves vision-language models with each stage as its own service."""

from chiasm.local import serve
from chiasm.runtime.host.machine import installed_version

__all__ = ["__version__", "serve"]
__version__ = installed_version("chiasm") or "0"  # a bare source tree has none
