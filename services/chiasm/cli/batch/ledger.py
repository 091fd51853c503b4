"""Which lines have their answers. The output file is the only record that outlives a run."""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

from chiasm.cli.batch.lines import Line, is_answer, read_lines
from chiasm.errors import StartupError

LINE_START = b'{"id": "batch_req_'


class Ledger:
    """Opening keeps the output's answers and drops its errors, so those lines are tried again."""

    def __init__(self, source: Path, target: Path, cleanup: ExitStack) -> None:
        if not source.is_file():
            raise StartupError(f"{source} is not a file")
        if target.exists() and (not target.is_file() or target.samefile(source)):
            raise StartupError(f"{target} must be a file of its own, since a run resumes from it")
        self.source, self._target, self._cleanup = source, target.resolve(), cleanup
        self.num_lines = self.num_answered = self.num_failed = 0
        # With no name it is a temporary file, so memory does not grow with the batch.
        self._index = cleanup.enter_context(closing(sqlite3.connect("")))
        self._index.execute("CREATE TABLE line (name PRIMARY KEY, id UNIQUE, number, answered)")
        for line in read_lines(source):
            self.num_lines += 1
            if line.custom_id is not None:
                row = (json.dumps(line.custom_id), line.id, line.number)
                self._index.execute("INSERT OR IGNORE INTO line VALUES (?, ?, ?, 0)", row)
        try:
            self._output = self._resume()
        except OSError as error:
            raise StartupError(f"cannot write {target}: {error.strerror}") from None

    def unanswered(self) -> Iterator[Line]:
        for line in read_lines(self.source):
            first, answered = self._index.execute(
                "SELECT number, answered FROM line WHERE name = ?", [json.dumps(line.custom_id)]
            ).fetchone() or (line.number, False)
            if first != line.number:
                line.problem = f"line {first} has the same custom_id"
            if first != line.number or not answered:
                yield line

    def write(self, result: dict[str, Any]) -> None:
        text = json.dumps(result, ensure_ascii=False) + "\n"
        try:
            self._output.write(text.encode(errors="backslashreplace"))
            self._output.flush()
        except OSError as error:
            raise StartupError(f"cannot write {self._target}: {error.strerror}") from None
        self.num_answered += is_answer(result)
        self.num_failed += not is_answer(result)

    def _resume(self) -> BinaryIO:
        """The new output takes the old one's place whole, so a kill here loses nothing."""
        old = self._locked(self._target)
        old.seek(0)
        draft = self._target.with_name(f".{self._target.name}.resuming")
        new = self._locked(draft)
        self._cleanup.callback(draft.unlink, missing_ok=True)
        new.truncate(0)
        new.writelines(text for text in old if self._keeps(text))
        new.flush()
        os.fsync(new.fileno())
        shutil.copymode(self._target, draft)
        draft.replace(self._target)
        return new

    def _keeps(self, text: bytes) -> bool:
        is_torn = not text.endswith(b"\n") and LINE_START.startswith(text[: len(LINE_START)])
        if is_torn or not text.strip():
            return False
        try:
            result = json.loads(text)
            if not is_answer(result):
                return False
            query = "UPDATE line SET answered = 1 WHERE id = ? AND NOT answered"
            if self._index.execute(query, [result["id"]]).rowcount:
                self.num_answered += 1
                return True
            found = f"an answer for {result['custom_id']!r}, whose line has changed or gone"
        except (ValueError, LookupError, TypeError, sqlite3.Error):
            found = "something other than a batch's results"
        raise StartupError(f"{self._target} holds {found}; name another output, or delete it")

    def _locked(self, path: Path) -> BinaryIO:
        file = self._cleanup.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing {self._target}") from None
        return file
