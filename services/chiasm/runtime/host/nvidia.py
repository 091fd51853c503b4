"""What NVIDIA's driver says of this machine. It needs no torch, and takes no memory on a GPU."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import pynvml

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import installed_version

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


@contextmanager
def _nvml() -> Iterator[None]:
    """Raises NVMLError without a working driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def num_gpus() -> int:
    with suppress(pynvml.NVMLError), _nvml():
        return int(pynvml.nvmlDeviceGetCount())
    return 0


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
    version, cuda = "", ""
    with suppress(pynvml.NVMLError), _nvml():
        version = pynvml.nvmlSystemGetDriverVersion()
        number = pynvml.nvmlSystemGetCudaDriverVersion_v2()  # 12040 is 12.4
        cuda = f"{number // 1000}.{number % 1000 // 10}"
    return Driver(version, cuda) if version else None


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
    found = {}
    for index in range(num_gpus()):
        with suppress(pynvml.NVMLError), _nvml():
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            info, uuid = pynvml.nvmlDeviceGetMemoryInfo(gpu), pynvml.nvmlDeviceGetUUID(gpu)
            found[str(index)] = found[uuid] = Memory(info.free, info.total)
    return found
