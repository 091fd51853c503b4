"""The checks' results, as a table and as a file. Nothing here needs more than Python itself."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from chiasm.runtime.errors import StartupError

FORMAT, FORMAT_VERSION = "chiasm-verify", 1
NAME_WIDTH = 28

Result: TypeAlias = Literal["pass", "fail", "skip", "info"]


class Failure(Exception):
    """Ends a check. Its message is the row's detail."""


@dataclass(frozen=True)
class Check:
    name: str
    result: Result
    detail: str
    value: float | None = None
    limit: float | None = None


@dataclass
class Report:
    """Prints each row as it comes, since a check may take minutes."""

    checks: list[Check] = field(default_factory=list)

    def add(
        self,
        name: str,
        result: Result,
        detail: str,
        value: float | None = None,
        limit: float | None = None,
    ) -> None:
        if not self.checks:
            print(f"{'Check':{NAME_WIDTH}} Result Detail")
        # A server's words reach the terminal here.
        detail = "".join(c if c.isprintable() else " " for c in detail)
        self.checks.append(Check(name, result, detail, _finite(value), _finite(limit)))
        shown = "FAIL" if result == "fail" else result
        print(f"{name:{NAME_WIDTH}} {shown:6} {detail}", flush=True)

    def within(self, name: str, what: str, value: float, limit: float, more: str = "") -> None:
        """Adds a row that passes if the value is within the limit. NaN fails."""
        detail = f"{what} {value:.2g}, limit {limit:.2g}{more and f'; {more}'}"
        self.add(name, "pass" if value <= limit < math.inf else "fail", detail, value, limit)

    def expect(self, name: str, holds: bool, detail: str) -> None:
        self.add(name, "pass" if holds else "fail", detail)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records an exception in the block as a failed check, so that the others still run."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, Failure | StartupError) else f"{type(error).__name__}: "
            self.add(name, "fail", kind + " ".join(str(error).split())[:400])

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if check.result == "fail"]

    def save(self, path: Path, **context: object) -> None:
        head = {"format": FORMAT, "version": FORMAT_VERSION, "passed": not self.failed}
        content = head | context | {"checks": list(map(asdict, self.checks))}
        path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _finite(number: float | None) -> float | None:
    """Replaces NaN and infinity, which JSON cannot hold."""
    return number if number is not None and math.isfinite(number) else None
