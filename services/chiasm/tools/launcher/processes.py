"""The launcher's child processes. Each leads a process group, which holds whatever it starts."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from chiasm.decoder.settings import LASTING_TMPDIR
from chiasm.tools.launcher import reaper

MAX_MISSED_PROBES = 6
MAX_HELD_LINES = 10_000
# Each child tells the reaper its own group before its command runs, through a standard input that
# is the reaper's pipe. The launcher could be killed before it told, and leave the child running.
TELL_REAPER = ["/bin/sh", "-c", 'echo "+$$" >&0 && exec "$@" </dev/null', "sh"]


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    is_ready: Callable[[], bool]
    is_alive: Callable[[], bool] = lambda: True
    process: "subprocess.Popen[str]" = field(init=False)
    started: float = field(init=False)
    reader: threading.Thread = field(init=False)
    complaint: str = ""  # its own one-line reason for giving up
    num_missed_probes: int | None = None  # in a row; None until it has answered one


class Processes:
    def __init__(self, show: Callable[[str, str], None]) -> None:
        """`show` takes a child's name and a line of its output."""
        self._show = show
        self._held: deque[tuple[str, str]] | None = None
        self._output_lock = threading.Lock()
        self.folder = Path(tempfile.mkdtemp(prefix="chiasm-"))
        self.running: list[Child] = []
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", reaper.__file__, self.folder],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, child: Child) -> None:
        child.process = subprocess.Popen(
            [*TELL_REAPER, *child.command],
            env={
                **child.environment,
                "TMPDIR": str(self.folder),
                LASTING_TMPDIR: str(self.folder.parent),
            },
            stdin=self._reaper.stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        child.started, child.complaint = time.monotonic(), ""
        child.num_missed_probes = None
        child.reader = threading.Thread(target=self._forward, args=(child,), daemon=True)
        child.reader.start()
        self.running.append(child)

    @contextmanager
    def holding_output(self) -> Iterator[None]:
        """Shows the children's lines only after the block, and never if it raises."""
        self._held = deque(maxlen=MAX_HELD_LINES)
        yield
        with self._output_lock:
            for name, line in self._held:
                self._show(name, line)
            self._held = None

    def collect_dead(self) -> list[Child]:
        """The children that have exited. What they left running is killed."""
        dead = [child for child in self.running if child.process.poll() is not None]
        for child in dead:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
            self._tell_reaper(f"-{child.process.pid}")
            child.reader.join(timeout=1)
            self.running.remove(child)
        return dead

    def kill_silent(self) -> None:
        """Kills the children that fail their liveness checks. `collect_dead` then finds them."""
        for child in self.running:
            if child.is_alive():
                child.num_missed_probes = 0
            elif child.num_missed_probes is not None:
                child.num_missed_probes += 1
                if child.num_missed_probes >= MAX_MISSED_PROBES:
                    child.complaint = "it had stopped answering"
                    child.process.kill()

    def stop(self, children: Iterable[Child], timeout_s: float) -> None:
        """Sends the children SIGTERM, and waits a limited time for them to exit."""
        waiting = [child for child in children if child in self.running]
        for child in waiting:
            child.process.terminate()
        deadline = time.monotonic() + timeout_s
        while any(child in self.running for child in waiting) and time.monotonic() < deadline:
            time.sleep(0.05)
            self.collect_dead()

    def close(self) -> None:
        """Kills whatever still runs."""
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        self._reaper.wait()
        for child in self.running:
            child.process.wait()

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(f"{line}\n".encode())

    def _forward(self, child: Child) -> None:
        assert child.process.stdout is not None
        with child.process.stdout as lines:
            for line in lines:
                if line.startswith("chiasm: "):
                    child.complaint = line.removeprefix("chiasm: ").strip()
                elif line.strip():
                    self._show_or_hold(child.name, line.rstrip())

    def _show_or_hold(self, name: str, line: str) -> None:
        with self._output_lock:
            if self._held is None:
                self._show(name, line)
            else:
                self._held.append((name, line))
