"""Finds an installation that cannot work before anything slow starts, and names the fix."""

from importlib.util import find_spec

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.cores import tune_cpu_libraries
from chiasm.runtime.host.machine import installed_version

TESTED_VLLM = "0.36.0"
FIX = "install Chiasm with the cpu or the gpu extra by the README's command, or run `make serve`"


def require_torch() -> None:
    """Also sets the variables that torch reads as it is imported."""
    _require("torch")
    tune_cpu_libraries()


def require_engine(allow_untested: bool) -> None:
    _require("torch")
    _require("vllm")
    # Chiasm hooks into vLLM's internals, and a hook that no longer fits may fail silently.
    version = installed_version("vllm")
    if version.partition("+")[0] != TESTED_VLLM and not allow_untested:
        raise StartupError(
            f"this Chiasm is tested with vLLM {TESTED_VLLM}, not {version or 'this build'}; "
            f"install vllm=={TESTED_VLLM}, or give --allow-untested-vllm"
        )


def _require(module: str) -> None:
    if find_spec(module) is None:
        raise StartupError(f"this command needs {module}; {FIX}")
