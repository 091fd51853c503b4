"""The worker processes.

The standard pools do not fit: there one death fails every job, and a job cannot hand units over
while it still decodes.
"""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from chiasm.preprocessor import metrics
from chiasm.preprocessor.workers import worker
from chiasm.preprocessor.workers.jobs import DecodeJob, ProbeJob
from chiasm.runtime.budget import Budget
from chiasm.runtime.concurrency import in_background
from chiasm.runtime.errors import InvalidRequest, RequestError, Unavailable
from chiasm.runtime.host.cores import LOCK_FILE
from chiasm.runtime.settings import MIB

# A job whose caller has left gets this long, since most end sooner than a new worker starts.
ABANDON_AFTER_S = 1
EXIT_WAIT_S = 0.1
# A worker's memory limit: this much, its file, and so much for each pixel that a job may have.
BASE_BYTES = 250 * MIB
PIXEL_BYTES = {"image": 12, "document": 12, "video": 100}  # a codec keeps many frames
MEMORY_POLL_S, MEMORY_MARGIN = 0.02, 32 * MIB  # the margin is for what it takes between polls


def _environment() -> dict[str, str]:
    """A worker parses users' files, so it gets no token or password."""
    needed = ("PATH", "LD_LIBRARY_PATH", "HOME", "LANG", "TMPDIR", LOCK_FILE)
    kept = {k: v for k, v in os.environ.items() if k in needed or k.startswith("PYTHON")}
    return kept | {"OMP_NUM_THREADS": "1"}


class _OverMemory(Exception):
    pass


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=_environment(),
            )
        self._usage = psutil.Process(self._process.pid)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def cpu_seconds(self) -> float:
        return sum(self._usage.cpu_times()[:2])

    def was_killed(self) -> bool:
        """For one whose socket has closed. No file can raise SIGKILL, so that came from outside."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(EXIT_WAIT_S) == -signal.SIGKILL
        return False

    async def keep_within(self, num_bytes: int) -> None:
        """Watches its memory. With a limit on allocations, PDFium would silently skip pictures."""
        while True:
            await asyncio.sleep(MEMORY_POLL_S)
            if self._usage.memory_info().rss > num_bytes - MEMORY_MARGIN:
                raise _OverMemory

    async def send(self, job: ProbeJob | DecodeJob, file: bytes) -> None:
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._socket, worker.frame_head(job, len(file)))
        if file:
            await loop.sock_sendall(self._socket, file)

    async def receive(self) -> tuple[Any, memoryview]:
        value_bytes, payload_bytes = worker.LENGTHS.unpack(await self._read(worker.LENGTHS.size))
        return pickle.loads(await self._read(value_bytes)), await self._read(payload_bytes)

    async def _read(self, num_bytes: int) -> memoryview:
        data = rest = memoryview(bytearray(num_bytes))
        while rest:
            count = await asyncio.get_running_loop().sock_recv_into(self._socket, rest)
            if not count:
                raise ConnectionResetError
            rest = rest[count:]
        return data

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


class WorkerPool:
    def __init__(self, size: int, timeout_s: float) -> None:
        self.size = size
        self._timeout_s = timeout_s
        self._workers = {_Worker() for _ in range(size)}
        self._idle = list(self._workers)
        self._turns = Budget(size)  # its headroom is a worker that starts when it is needed

    async def run(
        self, job: ProbeJob | DecodeJob, file: bytes, take: Callable[[Any, memoryview], None]
    ) -> float:
        """Calls `take` with each value and payload that the job yields. Returns the seconds
        that a worker spent on it."""
        turn = await self._turns.wait_for(1)
        wanted, began = True, time.perf_counter()

        def take_if_wanted(value: Any, payload: memoryview) -> None:
            if wanted:
                take(value, payload)

        running = asyncio.create_task(self._drive(job, file, take_if_wanted))
        running.add_done_callback(lambda _: turn.release())
        try:
            failure = await asyncio.shield(running)
        except asyncio.CancelledError:
            wanted = False
            asyncio.get_running_loop().call_later(ABANDON_AFTER_S, running.cancel)
            raise
        if failure:
            raise failure
        return time.perf_counter() - began

    async def _drive(
        self, job: ProbeJob | DecodeJob, file: bytes, take: Callable[[Any, memoryview], None]
    ) -> RequestError | None:
        while self._idle and not self._idle[-1].alive:
            self._end(self._idle.pop())
        try:
            process = self._idle.pop() if self._idle else self._start()
        except OSError as error:
            return Unavailable(f"A decode worker could not start: {error.strerror}.")
        kind, in_step, cpu_before = job.options.kind, False, process.cpu_seconds
        limit = BASE_BYTES + len(file) + PIXEL_BYTES[kind] * job.options.max_pixels
        try:
            async with asyncio.timeout(self._timeout_s), in_background(process.keep_within(limit)):
                await process.send(job, file)
                while True:
                    value, payload = await process.receive()
                    if value is None or isinstance(value, RequestError):
                        in_step = True
                        return value
                    take(value, payload)
        except TimeoutError:
            if process.cpu_seconds - cpu_before < self._timeout_s / 4:
                return Unavailable(f"A decode worker got too little CPU time for the {kind}.")
            problem = f"took more than {self._timeout_s:g} seconds to decode"
        except _OverMemory:
            problem = f"needs more than {limit // MIB:,} MiB of memory to decode"
        except ConnectionError:
            if process.was_killed():
                return Unavailable("A decode worker was killed, perhaps for lack of memory.")
            problem = "crashed its decoder"
        finally:
            if in_step:
                self._idle.append(process)
            else:
                self._end(process)
                with suppress(OSError):  # the next job tries again
                    self._idle.append(self._start())
        return InvalidRequest(f"The {kind} {problem}.", code=f"invalid_{kind}")

    def _start(self) -> _Worker:
        self._workers.add(process := _Worker())
        return process

    def _end(self, process: _Worker) -> None:
        metrics.WORKER_DEATHS.inc()
        process.kill()
        self._workers.remove(process)

    def close(self) -> None:
        for process in self._workers:
            process.kill()
