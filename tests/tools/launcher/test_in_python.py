"""`chiasm.serve`, and the batch command that uses it."""

import json
import signal

import psutil
import pytest

import chiasm
from chiasm.runtime.errors import StartupError
from tests.support.processes import CHIASM, Process, all_gone, wait_until
from tests.support.replies import HELLO


def test_a_failed_start_raises_with_the_cause(tiny):
    with pytest.raises(StartupError, match="--max-images"):
        chiasm.serve(tiny("smolvlm"), max_images="many")


@pytest.mark.engine
@pytest.mark.slow
def test_a_batch_starts_its_own_server_and_leaves_nothing_running(tiny, tmp_path):
    line = {"custom_id": "a", "body": {"messages": HELLO, "max_tokens": 3, "ignore_eos": True}}
    (tmp_path / "in").write_text(json.dumps(line))
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    command = [CHIASM, "run-batch", *files, "--model", tiny("smolvlm"), "--max-model-len", "256"]
    started = set()

    def note_processes():
        started.update(psutil.Process(batch.process.pid).children(recursive=True))
        return len(started)

    with Process(command) as batch:
        wait_until(lambda: note_processes() > 3, 120)
        batch.process.send_signal(signal.SIGKILL)
        wait_until(lambda: all_gone(started))
    with Process(command) as batch:
        wait_until(lambda: batch.process.poll() is not None or not note_processes(), 400)
        assert batch.process.returncode == 0
    wait_until(lambda: all_gone(started))
    usage = json.loads((tmp_path / "out").read_text())["response"]["body"]["usage"]
    assert usage["completion_tokens"] == 3
