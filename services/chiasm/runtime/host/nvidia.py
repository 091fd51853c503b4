"""What nvidia-smi says of this machine. It needs no torch, and takes no memory on a GPU."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import installed_version
from chiasm.runtime.settings import MIB

FIRST_DRIVERS = {12: 525, 13: 580}  # of each major release of CUDA


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: str  # the newest that it runs, with any forward-compatibility package; may be empty

    def __str__(self) -> str:
        return f"driver {self.version}" + (self.cuda and f", for CUDA {self.cuda}")


class Memory(NamedTuple):
    free: int
    total: int


def ask(*arguments: str) -> str:
    """Empty without a working driver."""
    try:
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""


def num_gpus() -> int:
    return ask("-L").count("(UUID: GPU-")


def visible_gpus() -> list[str] | None:
    """Those that CUDA_VISIBLE_DEVICES names. None if it is not set."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return [gpu.strip() for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]


def why_a_gpu_is_meant() -> str:
    """Empty on a machine without one, or where CUDA_VISIBLE_DEVICES hides them on purpose."""
    if (visible := visible_gpus()) is not None:
        return "CUDA_VISIBLE_DEVICES names a GPU" if visible else ""
    # The container runtime's variable, which vLLM's image and Kubernetes' device plugin set.
    if os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "none", "void"):
        return "NVIDIA_VISIBLE_DEVICES asks for a GPU"
    if shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl"):
        return "NVIDIA's driver is installed"
    return ""


def no_gpu(flag: str, value: str) -> StartupError:
    """For a GPU that is meant and not found. A CPU would silently be a hundred times slower."""
    reason = why_a_gpu_is_meant() if value == "auto" else f"{flag} is {value}"
    return StartupError(
        f"{reason}, but no GPU can be used; check nvidia-smi and CUDA_VISIBLE_DEVICES, "
        f"or give {flag} cpu"
    )


def driver() -> Driver | None:
    versions = dict(re.findall(r"(Driver|CUDA) Version\s*:\s*([\d.]+)", ask("-q", "-d", "COMPUTE")))
    return Driver(versions["Driver"], versions.get("CUDA", "")) if "Driver" in versions else None


def driver_problem(found: Driver) -> str:
    """Empty if the driver runs the CUDA that torch was installed with, or if either is unknown."""
    runtime = installed_version("nvidia-cuda-runtime") or installed_version(
        "nvidia-cuda-runtime-cu12"
    )
    needed = int(runtime.partition(".")[0] or 0)
    if not found.cuda or int(found.cuda.partition(".")[0]) >= needed:
        return ""
    fix = f"driver {FIRST_DRIVERS[needed]} or newer" if needed in FIRST_DRIVERS else "a newer one"
    return f"this machine has NVIDIA's {found}, and torch needs CUDA {needed}; install {fix}"


def require_driver() -> None:
    """Or an encoder would fall back to the CPU, and an engine would end in a traceback."""
    if (found := driver()) and (problem := driver_problem(found)):
        raise StartupError(problem)


def memories() -> dict[str, Memory]:
    """By each GPU's number and by its UUID. One that shares the host's memory reports none."""
    table = ask("--query-gpu=index,uuid,memory.free,memory.total", "--format=csv,noheader,nounits")
    return {
        name: Memory(int(free) * MIB, int(total) * MIB)
        for *names, free, total in re.findall(r"^(\d+), (\S+), (\d+), (\d+)$", table, re.MULTILINE)
        for name in names
    }
