"""An encoder has the threads that it is given, and MKL stays free to use fewer."""

import subprocess
import sys

import pytest

from tests.support.processes import users_environment

# It stops where the encoder would load its tower, in a container that is limited to one core.
ENCODER = """
import ctypes, sys
from chiasm.cli import main, services
from chiasm.runtime.host import cores

def report(role, settings, run):
    import torch
    from chiasm.encoder.model import take_device

    take_device(settings)
    mkl = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    print(torch.get_num_threads(), mkl.mkl_serv_get_dynamic())

services.run_service, cores.num_cores = report, lambda: 1
main.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "threads"), [([], "1"), (["--encoder-threads", "2"], "2")])
def test_threads_follow_the_flag_or_the_container_and_leave_mkl_its_choice(flags, threads):
    done = subprocess.run(
        [sys.executable, "-c", ENCODER, "encoder", "--encoder-device", "cpu", *flags],
        env=users_environment(),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stdout.split() == [threads, "1"], done.stderr
