"""The launcher's children do not outlive it."""

import subprocess
import sys

import psutil

from tests.support.processes import all_gone, wait_until

# This launcher dies at the earliest moment at which it has a child.
LAUNCHER = """
import os, subprocess
from chiasm.tools.launcher.processes import Child, Processes

def start_and_die(*arguments, start=subprocess.Popen, **options):
    print(start(*arguments, **options).pid, flush=True)
    os.kill(os.getpid(), 9)

processes = Processes(print)
subprocess.Popen = start_and_die
processes.start(Child("sleeper", ["sleep", "20"], os.environ, lambda: True))
"""


def test_a_launcher_that_is_killed_while_it_starts_a_child_leaves_none():
    launcher = subprocess.run([sys.executable, "-c", LAUNCHER], capture_output=True, text=True)
    pid = int(launcher.stdout)
    children = [process for process in psutil.process_iter() if process.pid == pid]
    wait_until(lambda: all_gone(children), 10)
