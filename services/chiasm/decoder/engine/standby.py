"""A fork of the decoder that waits to become vLLM's engine, and so need not import vLLM again.

vLLM cannot fork when it starts its engine, as the decoder uses gRPC by then.
"""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.context import ForkProcess, SpawnContext, SpawnProcess
from typing import Any

from vllm.v1.engine import core, utils  # noqa: F401 - the engine runs `core`

from chiasm.decoder.engine.imports import end_with_parent
from chiasm.runtime.host.machine import raise_open_file_limit

_waiting: list["Standby"] = []  # at most one


def fork_standby() -> None:
    """Call this before the process has threads or has computed with torch."""
    _waiting.append(Standby())
    utils.get_mp_context = StandbyContext


def dismiss_standby() -> None:
    if _waiting:
        standby = _waiting.pop()
        standby.kill()
        standby.join()


class Standby(ForkProcess):
    """It is forked when it is made. `start` hands it the job that `assign` has named."""

    def __init__(self) -> None:
        super().__init__()
        self.threads = os.environ["OMP_NUM_THREADS"]  # as torch has read it
        self._inbox, self._outbox = multiprocessing.Pipe(duplex=False)
        super().start()
        self._inbox.close()

    def assign(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> "Standby":
        self.name, self._job = name, (target, kwargs)
        return self

    def start(self) -> None:
        with self._outbox:
            self._outbox.send((self.name, dict(os.environ)))
            self._outbox.send(self._job)

    def run(self) -> None:
        self._outbox.close()
        try:
            self.name, variables = self._inbox.recv()
        except (EOFError, KeyboardInterrupt):  # the decoder has ended
            return
        # Take on what a new process would inherit, before the job imports modules that read it.
        # Only the differences are set: setproctitle finds the command line by the original strings.
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())
        raise_open_file_limit()
        end_with_parent()
        target, kwargs = self._inbox.recv()
        target(**kwargs)


class StandbyContext(SpawnContext):
    """vLLM makes its engines with this. The first is the standby, and the others are spawned."""

    def Process(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> Any:  # type: ignore[override]  # noqa: N802
        # Only a new process can be given a NUMA node, a queue or another number of threads.
        if (
            kwargs["vllm_config"].parallel_config.numa_bind
            or kwargs["tensor_queue"]
            or any(standby.threads != os.environ["OMP_NUM_THREADS"] for standby in _waiting)
        ):
            dismiss_standby()
        if _waiting:
            return _waiting.pop().assign(target, name, kwargs)
        return SpawnProcess(target=target, name=name, kwargs=kwargs)
