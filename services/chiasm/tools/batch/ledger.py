"""Which lines have their answers. The output file is the only record that outlives a run."""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from chiasm.gateway.batches.lines import Line, as_text, is_answer, read_lines
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import StartupError
from chiasm.tools.local_files import Folders

LINE_START = b'{"id": "batch_req_'


# Each model's weights_id by its name, which is None on a server that is not Chiasm.
Served: TypeAlias = dict[str, str | None]


class Ledger:
    """Checks the input and locks the output. Call `resume` before the other methods."""

    def __init__(self, source: Path, target: Path, folders: Folders, cleanup: ExitStack) -> None:
        if not source.is_file():
            raise StartupError(f"{source} is not a file")
        if target.exists() and (not target.is_file() or target.samefile(source)):
            raise StartupError(f"{target} must be a file of its own, since a run resumes from it")
        self.source, self._target, self._cleanup = source, target.resolve(), cleanup
        self.folders = folders
        self.num_lines = self.num_answered = self.num_failed = 0
        # With no name it is a temporary file, so memory does not grow with the batch.
        self._index = cleanup.enter_context(closing(sqlite3.connect("")))
        self._index.execute("CREATE TABLE line (name PRIMARY KEY, id UNIQUE, number, answered)")
        self._index.execute("CREATE TABLE model (name PRIMARY KEY)")
        for line in read_lines(source):
            self.num_lines += 1
            if line.custom_id is not None:
                row = (json.dumps(line.custom_id), line.id, line.number)
                self._index.execute("INSERT OR IGNORE INTO line VALUES (?, ?, ?, 0)", row)
                model = json.dumps(line.body.get("model") or "")
                self._index.execute("INSERT OR IGNORE INTO model VALUES (?)", [model])
        with self._writing():
            self._old = self._locked(self._target)

    def asks_for(self, model: str) -> bool:
        """Whether a line names this model, or for "" whether one names none."""
        query = "SELECT 1 FROM model WHERE name = ?"
        return bool(self._index.execute(query, [json.dumps(model)]).fetchone())

    def weights_of(self, reply: Any) -> str | None:
        """Those of the model that a reply names, or else of the server's first."""
        name = reply.get("model") if isinstance(reply, dict) else None
        return self.served.get(str(name), next(iter(self.served.values()), None))

    def resume(self, served: Served) -> None:
        """Keeps the output's answers and drops its errors, so that those lines are tried again."""
        self.served = served
        with self._writing():
            self._output = self._rewritten()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"cannot write {self._target}: {error.strerror}") from None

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
        with self._writing():
            self._output.write(as_text(result))
            self._output.flush()
        self.num_answered += is_answer(result)
        self.num_failed += not is_answer(result)

    def _rewritten(self) -> BinaryIO:
        """The new output takes the old one's place whole, so a kill here loses nothing."""
        self._old.seek(0)
        draft = self._target.with_name(f".{self._target.name}.resuming")
        new = self._locked(draft)
        self._cleanup.callback(draft.unlink, missing_ok=True)
        new.truncate(0)
        new.writelines(text for text in self._old if self._keeps(text))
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
            has_its_line = self._index.execute(query, [result["id"]]).rowcount
            if not (why := self._why_stale(result) if has_its_line else "line has changed or gone"):
                self.num_answered += 1
                return True
            found = f"an answer for {result['custom_id']!r}, whose {why}"
        except (ValueError, LookupError, TypeError, AttributeError, sqlite3.Error):
            found = "something other than a batch's results"
        raise StartupError(f"{self._target} holds {found}; name another output, or delete it")

    def _why_stale(self, result: dict[str, Any]) -> str:
        made_from, name = result.get("chiasm", {}), result["response"]["body"].get("model")
        if weights := made_from.get("weights_id"):
            if weights != self.weights_of(result["response"]["body"]):
                return "model had other weights than the server's"
        elif name and name not in self.served:  # all that version 1 tells
            return f"model was {name}"
        for place, known in made_from.get("files", {}).items():
            with suppress(StartupError):  # one that was tidied away has not changed
                if digest(self.folders.read(place)).hex() != known:
                    return f"file {place} has changed"
        return ""

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        self._cleanup.callback(_close, file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing {self._target}") from None
        return file


def _close(file: BinaryIO) -> None:
    """Every write is flushed, so only one that has failed, and was reported, can fail here."""
    with suppress(OSError):
        file.close()
