"""Lets live work run in the middle of a batch's pass through the tower.

On a CPU one image takes seconds, which a live request must not wait for. A GPU's passes are short.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from chiasm.runtime.host.cores import cores_are_shared

T = TypeVar("T")
# An engine on the same cores reads a live prompt next. So a batch rests for this share of the time
# that the prompt's encoding took.
REST_SHARE, POLL_S = 0.4, 0.005


class Interruptions(TorchFunctionMode):
    """Within `with`, work that has been submitted runs before the next of torch's operations."""

    def __init__(self, thread: Executor) -> None:
        super().__init__()
        self._thread = thread
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._rest_until = 0.0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._waiting.append((future := Future[T](), work))
        self._thread.submit(self._run_waiting)  # for when there is no pass to interrupt
        return future

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._run_waiting()
        while time.monotonic() < self._rest_until:
            time.sleep(POLL_S)
            self._run_waiting()
        return func(*args, **kwargs or {})

    def _run_waiting(self) -> None:
        while self._waiting:
            future, work = self._waiting.popleft()
            began = time.monotonic()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)
            if cores_are_shared():
                self._rest_until = time.monotonic() + REST_SHARE * (time.monotonic() - began)
