"""A CPU engine's threads spin while it has the cores alone, and sleep while others need them."""

import os
import subprocess
import sys

import pytest

from chiasm.gateway.fleet.models_file import Listed
from chiasm.runtime.host.cores import LOCK_FILE
from chiasm.runtime.host.machine import num_cores
from chiasm.tools.launcher import children
from chiasm.tools.launcher.settings import ServeSettings
from tests.support.processes import Process, wait_until

# For each line that it reads, it runs a step. It prints whether OpenMP's second thread is running.
ENGINE = """
import sys, time, threading, psutil, torch
from chiasm.decoder.plugin.cpu.core_sharing import CoreSharing

def threads():
    return {thread.id for thread in psutil.Process().threads()}

before, values = threads(), torch.empty(1 << 20)
values.fill_(1)
(second,) = threads() - before
sharing = CoreSharing()
for _ in sys.stdin:
    with sharing.step(reads_a_prompt=True):
        time.sleep(0.1)
        values.add_(1)
        time.sleep(0.1)
        print(psutil.Process(second).status(), flush=True)
"""
ENCODER = """
import time
from chiasm.runtime.host.cores import needing_cores

with needing_cores():
    print("encoding", flush=True)
    time.sleep(600)
"""


def test_an_engine_spins_only_while_no_encoder_works_and_again_once_one_has_died(tmp_path):
    shared = {LOCK_FILE: str(tmp_path / "lock")}
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "INFINITE"}
    with subprocess.Popen(
        [sys.executable, "-c", ENGINE],
        env=os.environ | shared | threads,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as engine:

        def step():
            print(file=engine.stdin, flush=True)
            state = engine.stdout.readline().strip()
            assert state, "the engine has died"
            return state

        assert step() == "running"
        with Process([sys.executable, "-c", ENCODER], shared) as encoder:
            wait_until(lambda: "encoding" in encoder.log)
            wait_until(lambda: step() == "sleeping")
        wait_until(lambda: step() == "running")


@pytest.mark.parametrize(("threads", "shared"), [(None, True), (1, False)])
def test_serve_names_a_lock_only_when_its_threads_outnumber_the_cores(tmp_path, threads, shared):
    assert num_cores() >= 2
    settings = ServeSettings(encoder_threads=threads, decoder_threads=threads)
    (wave,) = children.services([Listed(settings)], [], tmp_path)
    named = {child.name for child in wave if LOCK_FILE in child.environment}
    assert named == ({"decoder", "encoder", "preprocessor"} if shared else set())
