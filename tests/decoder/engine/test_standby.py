"""The fork that becomes a CPU's engine must be as a new process would be."""

import json
import subprocess
import sys

import pytest

from chiasm.decoder.engine import device
from tests.support.processes import users_environment

# It starts engines as vLLM does, after changing what the decoder and vLLM change.
DECODER = """
import ctypes, json, multiprocessing, os, resource, threading
from types import SimpleNamespace

def engine(vllm_config, tensor_queue):
    import torch

    threads = []
    (other := threading.Thread(target=lambda: threads.append(torch.get_num_threads()))).start()
    other.join()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    mkl = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    print(json.dumps({
        "name": multiprocessing.current_process().name,
        "threads": [torch.get_num_threads(), *threads],
        "mkl_may_use_fewer": bool(mkl.mkl_serv_get_dynamic()),
        "variables": [os.environ.get("ADDED"), os.environ.get("REMOVED")],
        "has_all_files": soft == hard,
    }), flush=True)

def new_engine(numa_bind=None, queue=None):
    config = SimpleNamespace(parallel_config=SimpleNamespace(numa_bind=numa_bind))
    kwargs = {"vllm_config": config, "tensor_queue": queue}
    return utils.get_mp_context().Process(target=engine, name="Engine", kwargs=kwargs)

from vllm.v1.engine import utils
from chiasm.decoder.engine.standby import fork_standby

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
fork_standby()
os.environ |= {"ADDED": "yes"}
del os.environ["REMOVED"]
first, second = new_engine(), new_engine()
first.start()
first.join()
kinds = [type(first).__name__, type(second).__name__]
for needs in ({"numa_bind": True}, {"queue": utils.get_mp_context().Queue()}):
    fork_standby()
    kinds.append(type(new_engine(**needs)).__name__)
fork_standby()
os.environ["OMP_NUM_THREADS"] = "2"
kinds.append(type(new_engine()).__name__)
print(json.dumps([kinds, len(multiprocessing.active_children())]), flush=True)
fork_standby()
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_it_takes_on_later_settings_gives_way_to_a_spawn_and_ends_with_its_decoder():
    """`run` returns only once the last standby has ended too, since that holds the output open."""
    env = users_environment({"REMOVED": "no", "OMP_NUM_THREADS": "1"})
    done = subprocess.run(
        [sys.executable, "-c", DECODER], env=env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == -9, done.stderr
    engine, (kinds, num_left) = map(json.loads, done.stdout.splitlines()[-2:])
    assert engine == {
        "name": "Engine",
        "threads": [1, 1],
        "mkl_may_use_fewer": True,
        "variables": ["yes", None],
        "has_all_files": True,
    }
    assert (kinds, num_left) == (["Standby", *4 * ["SpawnProcess"]], 0)


@pytest.mark.parametrize(
    ("version", "wanted", "forks"),
    [("0.36.0", "cpu", True), ("0.36.0", "cuda", False), ("0.36.0+cpu", "cpu", False)],
)
def test_only_our_cpu_operators_run_in_a_fork(monkeypatch, version, wanted, forks):
    monkeypatch.setattr(device, "installed_version", lambda _: version)
    monkeypatch.setattr(device.nvidia, "require_driver", lambda: None)
    assert device.can_fork_engine(wanted) == forks
