"""Worker processes, for work on users' input that may crash, hang or fill the memory.

The standard pools do not fit: there one death fails every job, and a job cannot hand results over
while it still runs.
"""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import psutil

from chiasm.runtime.errors import RequestError, Unavailable
from chiasm.runtime.host.cores import LOCK_FILE
from chiasm.runtime.worker_loop import LENGTHS, frame_head

Take: TypeAlias = Callable[[Any, memoryview], None]

EXIT_WAIT_S = 0.1
# A worker gets only these variables and Python's, and so no token or password.
VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME", "LANG", "TMPDIR", LOCK_FILE)


class WorkerCrashed(Exception):
    """The job ended its worker."""


class Worker:
    def __init__(self, name: str, module: str) -> None:
        self._name = name
        self.is_idle = True
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        env = {k: v for k, v in os.environ.items() if k in VARIABLES or k.startswith("PYTHON")}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=env | {"OMP_NUM_THREADS": "1"},
            )
        self.usage = psutil.Process(self.process.pid)

    async def run(self, job: object, payload: bytes, take: Take) -> None:
        """Calls `take` with each value and payload that the job yields, or raises its error."""
        self.is_idle, loop = False, asyncio.get_running_loop()
        try:
            for data in filter(None, (frame_head(job, len(payload)), payload)):
                await loop.sock_sendall(self._socket, data)
            while True:
                value_bytes, result_bytes = LENGTHS.unpack(await self._read(LENGTHS.size))
                value = pickle.loads(await self._read(value_bytes))
                if value is None or isinstance(value, RequestError):
                    break
                take(value, await self._read(result_bytes))
        except ConnectionError:
            with suppress(subprocess.TimeoutExpired):
                if self.process.wait(EXIT_WAIT_S) == -signal.SIGKILL:  # which no job can raise
                    problem = f"A {self._name} was killed, perhaps for lack of memory."
                    raise Unavailable(problem) from None
            raise WorkerCrashed from None
        self.is_idle = True
        if value:
            raise value.detached()

    async def _read(self, num_bytes: int) -> memoryview:
        data = rest = memoryview(bytearray(num_bytes))
        while rest:
            count = await asyncio.get_running_loop().sock_recv_into(self._socket, rest)
            if not count:
                raise ConnectionResetError
            rest = rest[count:]
        return data

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()


class WorkerPool:
    """Starts a worker whenever none is idle. Its user bounds the jobs, and so the workers."""

    def __init__(
        self,
        name: str,
        module: str,
        num_ready: int = 0,
        note_death: Callable[[], None] = lambda: None,
    ) -> None:
        """`name` is for messages, and `module` is a program that calls `serve_jobs`."""
        self._name, self._module, self._note_death = name, module, note_death
        self._workers: set[Worker] = set()
        self._idle = [self._start() for _ in range(num_ready)]

    @contextmanager
    def worker(self) -> Iterator[Worker]:
        """An idle worker. If the block leaves it in the middle of a job, it is replaced."""
        while self._idle and self._idle[-1].process.poll() is not None:
            self._end(self._idle.pop())
        worker = self._idle.pop() if self._idle else self._start()
        try:
            yield worker
        finally:
            if worker.is_idle:
                self._idle.append(worker)
            else:
                self._end(worker)
                with suppress(Unavailable):  # the next job tries again
                    self._idle.append(self._start())

    def _start(self) -> Worker:
        try:
            self._workers.add(worker := Worker(self._name, self._module))
        except OSError as error:
            raise Unavailable(f"A {self._name} could not start: {error.strerror}.") from None
        return worker

    def _end(self, worker: Worker) -> None:
        self._note_death()
        worker.kill()
        self._workers.remove(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
