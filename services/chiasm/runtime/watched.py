"""Files that may change while a service runs, such as a mounted Secret's."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from prometheus_client import Gauge

from chiasm.runtime.errors import StartupError

log = logging.getLogger(__name__)

STALE = Gauge(
    "chiasm_reload_failed", "1 while a changed file is unusable, and the last one holds.", ["flag"]
)
for _flag in ("models", "tenants", "ssl-certfile", "peer-tls-dir"):
    STALE.labels(_flag)

T = TypeVar("T")
RECHECK_INTERVAL_S = 1


class Watched(Generic[T]):
    """A value parsed from files, and reloaded when they change.

    Unusable files raise StartupError at first. Later, as while they are half written, the last good
    value stays in use.
    """

    def __init__(self, flag: str, paths: Sequence[Path], parse: Callable[..., T]) -> None:
        """`parse` takes each file's bytes, and raises ValueError or OSError."""
        self._flag, self._paths, self._parse = flag, paths, parse
        self._checked = time.monotonic()
        self._problem = ""
        try:
            self._contents = self._read()
            self._value = parse(*self._contents)
        except (OSError, ValueError) as error:
            raise StartupError(f"--{flag}: {error}") from None
        STALE.labels(flag).set_function(self._is_stale)

    def current(self) -> T:
        if time.monotonic() - self._checked > RECHECK_INTERVAL_S:
            self._checked = time.monotonic()
            self._reload()
        return self._value

    def _reload(self) -> None:
        try:
            if (contents := self._read()) != self._contents:
                self._value, self._contents = self._parse(*contents), contents
                log.info("read --%s again", self._flag)
            self._problem = ""
        except (OSError, ValueError) as error:
            if str(error) != self._problem:
                log.error("keeping the earlier --%s: %s", self._flag, error)
            self._problem = str(error)

    def _read(self) -> list[bytes]:
        return [path.read_bytes() for path in self._paths]

    def _is_stale(self) -> bool:
        self.current()
        return bool(self._problem)
