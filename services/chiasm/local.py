"""`chiasm.serve`: the whole stack on this machine, for a notebook or a script."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from os import PathLike
from typing import Self, TypeAlias

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import free_port

READY = "Chiasm is ready at "
STOP_TIMEOUT_S = 20

Model: TypeAlias = str | PathLike[str]


class Server:
    """A running `chiasm serve` at `url` (http://HOST:PORT). It stops when it is closed, or when
    this process ends."""

    def __init__(self, arguments: list[str]) -> None:
        self.url = self._error = ""
        self._ready_or_ended = threading.Event()
        # The server gets its own process session, so that interrupting a notebook's cell does not
        # stop it.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "chiasm.cli.exit_with_parent", "serve", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        threading.Thread(target=self._read_output, daemon=True).start()
        try:
            self._ready_or_ended.wait()
            if not self.url:
                raise StartupError(self._error or "the server did not start")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        assert self._process.stdin
        self._process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_S)
        finally:
            self._process.stdin.close()
            self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(READY):
                    self.url = line.removeprefix(READY).partition(". ")[0]
                    self._ready_or_ended.set()
                elif line.startswith(("chiasm: ", "Error: ")):
                    self._error = line.partition(": ")[2].strip()
                elif line.strip() and not line.startswith(("  curl ", "Stopping when")):
                    # Keep reading if our stderr is closed, or the server would block on its pipe.
                    with suppress(OSError, ValueError):
                        sys.stderr.write(line)
        self._ready_or_ended.set()


def serve(model: Model | list[Model] | None = None, *flags: str, **options: object) -> Server:
    """Starts `chiasm serve` on a free port, and returns when it is ready. Raises StartupError.

    with chiasm.serve(MODEL, max_model_len=8192) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    """
    models = model if isinstance(model, list) else filter(None, [model])
    words = [*map(str, models), "--port", str(free_port()), "--log-level", "warning", *flags]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple):
            words += [f"--{flag}={item}" for item in value]
        elif value is not None:
            words.append(f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return Server(words)
