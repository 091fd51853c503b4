"""Checks a batch's file, and cuts it into the chunks that gateways lease."""

import json
import sqlite3
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from chiasm.gateway.batches.lines import Line, numbered_texts, parse_line
from chiasm.runtime.settings import MIB

MAX_LINES, MAX_FILE_BYTES = 50_000, 200 * MIB
CHUNK_LINES, CHUNK_BYTES = 32, 4 * MIB  # a gateway that dies has its chunks answered again
MAX_ERRORS = 100


@dataclass
class Validation:
    endpoint: str
    served: Sequence[str]  # the names that a line may ask for
    num_lines: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    model: str = ""

    def chunks(self, file: BinaryIO) -> Generator[bytes, None, None]:
        """Each has lines of the form `NUMBER JSON`. They are of no use if there are errors."""
        lines, size = [], 0
        try:
            for number, text in self._checked(file):
                lines.append(f"{number} {text}".encode())
                size += len(lines[-1])
                if len(lines) == CHUNK_LINES or size > CHUNK_BYTES:
                    yield b"\n".join(lines)
                    lines, size = [], 0
        except ValueError as error:
            self.fail("invalid_file_format", f"The file {error}.")
        if lines:
            yield b"\n".join(lines)
        if not (self.num_lines or self.errors):
            self.fail("empty_file", "The file has no requests.")

    def fail(self, code: str, message: str, line: int | None = None) -> None:
        self.errors.append({"code": code, "message": message, "param": None, "line": line})

    def _checked(self, file: BinaryIO) -> Iterator[tuple[int, str]]:
        # With no name it is a temporary file, so memory does not grow with the batch.
        with closing(sqlite3.connect("", check_same_thread=False)) as seen:
            seen.execute("PRAGMA cache_size = 16")
            seen.execute("CREATE TABLE line (name PRIMARY KEY, number)")
            for number, text in numbered_texts(file):
                self.num_lines += 1
                if self.num_lines > MAX_LINES:
                    raise ValueError(f"has more than {MAX_LINES:,} requests")
                if problem := self._problem(parse_line(number, text, self.endpoint), seen):
                    self.fail(problem[0], f"Line {number}: {problem[1]}.", number)
                if len(self.errors) >= MAX_ERRORS:
                    return
                if not self.errors:
                    yield number, text

    def _problem(self, line: Line, seen: sqlite3.Connection) -> tuple[str, str] | None:
        if line.problem:
            return "invalid_line", line.problem
        name = json.dumps(line.custom_id)
        if first := seen.execute("SELECT number FROM line WHERE name = ?", [name]).fetchone():
            return "duplicate_custom_id", f"line {first[0]} has the same custom_id"
        seen.execute("INSERT INTO line VALUES (?, ?)", [name, line.number])
        if line.route != self.endpoint:
            return "mismatched_endpoint", f"its url must be the batch's, {self.endpoint}"
        asked = line.body.get("model") or next(iter(self.served), "")
        if asked not in self.served:
            return "model_not_found", f"the model {str(asked)[:100]!r} does not exist"
        self.model = self.model or asked
        if asked != self.model:
            return "mismatched_model", "a batch has one model, and the first line names another"
        return None


def read_chunk(chunk: bytes, endpoint: str) -> Iterator[Line]:
    for numbered in chunk.split(b"\n"):
        number, _, text = numbered.decode().partition(" ")
        yield parse_line(int(number), text, endpoint)
