"""What this machine has, and whether Chiasm can use it."""

import platform

import psutil
import torch

from chiasm import __version__
from chiasm.runtime.host import nvidia
from chiasm.runtime.host.machine import installed_version, num_cores
from chiasm.runtime.settings import GIB
from chiasm.tools.verify.report import Report

PACKAGES = ("torch", "triton", "transformers", "vllm")


def check_machine(report: Report, wanted: str) -> None:
    versions = {"chiasm": __version__} | {name: installed_version(name) for name in PACKAGES}
    report.add("software", "info", ", ".join(f"{k} {v}" for k, v in versions.items() if v))
    memory = psutil.virtual_memory()
    host = f"{platform.system()} {platform.machine()}, {num_cores()} cores"
    report.add("host", "info", f"{host}, {_free(memory.available, memory.total)}")
    if not (driver := nvidia.driver()):
        report.add("driver", "info", "no NVIDIA driver was found")
    elif wanted == "cpu":
        report.add("driver", "info", f"{driver}, but --encoder-device is cpu")
    elif problem := nvidia.driver_problem(driver):
        report.add("driver", "fail", problem)
    else:
        usable = torch.cuda.is_available()
        report.expect("driver", usable, f"{driver}{'' if usable else ', but torch finds no GPU'}")
    memories = nvidia.memories()
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        known = memories.get(f"GPU-{card.uuid}")
        room = _free(*known) if known else f"{card.total_memory / GIB:.1f} GiB"
        report.add(f"cuda:{index}", "info", f"{card.name}, sm_{card.major}{card.minor}, {room}")


def _free(free: int, total: int) -> str:
    return f"{free / GIB:.1f} of {total / GIB:.1f} GiB free"
