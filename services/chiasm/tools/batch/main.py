"""Starts a server if need be, resumes, sends, and reports."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from chiasm.local import serve
from chiasm.runtime.errors import StartupError
from chiasm.tools.batch.ledger import Ledger
from chiasm.tools.batch.sender import ask_what_is_served, send_all
from chiasm.tools.local_files import Folders

LOG_INTERVAL_S = 10  # where there is no terminal for a bar

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def run_batch(
    source: Path,
    target: Path,
    server: str | Sequence[str],
    api_key: str,
    concurrency: int,
    media_folders: Sequence[Path] = (),
) -> None:
    """`server` is a URL, or the arguments of `chiasm serve`."""
    with ExitStack() as cleanup:
        ledger = Ledger(source, target, Folders(source.parent, *media_folders), cleanup)
        if not isinstance(server, str):
            server = cleanup.enter_context(serve(*server, api_key=api_key or None)).url
        url = server.rstrip("/").removesuffix("/v1")
        ledger.resume(asyncio.run(ask_what_is_served(url, api_key, ledger)))
        if ledger.num_answered:
            console.print(f"Resuming: {_tally(ledger)}")
        if ledger.num_answered < ledger.num_lines:
            _send(ledger, url, api_key, concurrency)
    if ledger.num_failed:
        raise StartupError(f"{_tally(ledger)}; see {target}, and run this again to retry those")
    console.print(f"Done: {_tally(ledger)}")


def _send(ledger: Ledger, url: str, api_key: str, concurrency: int) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("Lines", total=ledger.num_lines, completed=ledger.num_answered)
        logged = time.monotonic()

        def progress() -> None:
            nonlocal logged
            bar.advance(task)
            if bar.disable and time.monotonic() - logged > LOG_INTERVAL_S:
                logged = time.monotonic()
                console.print(_tally(ledger))

        asyncio.run(send_all(ledger, url, api_key, concurrency, progress))


def _tally(ledger: Ledger) -> str:
    failures = f", and {ledger.num_failed:,} failed" if ledger.num_failed else ""
    return f"{ledger.num_answered:,} of {ledger.num_lines:,} lines have their answers{failures}"
