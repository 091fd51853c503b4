"""Sends a batch's lines, and waits out the server's refusals."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp

from chiasm.cli.batch.ledger import Ledger
from chiasm.cli.batch.lines import Line
from chiasm.cli.local_files import embed_files
from chiasm.concurrency import gather
from chiasm.errors import StartupError

BUSY, AWAY = 429, (502, 503, 504)
AWAY_PATIENCE_S = 600  # long enough for a decoder to restart
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 5
TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)


async def send_all(
    ledger: Ledger, url: str, api_key: str, concurrency: int, progress: Callable[[], None]
) -> None:
    headers = {"content-type": "application/json"}
    headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
    connector, lines = aiohttp.TCPConnector(limit=0), ledger.unanswered()
    async with aiohttp.ClientSession(
        headers=headers, connector=connector, timeout=TIMEOUT
    ) as session:
        await _check_server(session, url)

        async def work() -> None:
            for line in lines:
                ledger.write(await _result(session, url, line, ledger.source.parent))
                progress()

        await gather(work() for _ in range(concurrency))


async def _check_server(session: aiohttp.ClientSession, url: str) -> None:
    """A wrong address or key would fail every line alike."""
    try:
        async with session.get(f"{url}/v1/models") as reply:
            if not reply.ok and reply.status not in (BUSY, *AWAY):
                raise StartupError(
                    f"{reply.url} answered {reply.status}: {await reply.text():.300}"
                )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"cannot reach {url}: {error}") from None


async def _result(
    session: aiohttp.ClientSession, url: str, line: Line, folder: Path
) -> dict[str, Any]:
    if line.problem:
        return line.failure("invalid_line", line.problem)
    try:
        body = await asyncio.to_thread(_body, line, folder)
    except StartupError as error:
        return line.failure("unreadable_file", str(error))
    pause_s, deadline = FIRST_PAUSE_S, time.monotonic() + AWAY_PATIENCE_S
    while True:
        try:
            async with session.post(url + line.route, data=body) as reply:
                text = await reply.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            if time.monotonic() > deadline:
                raise StartupError(f"lost {url} ({error}); run this again to resume") from None
        else:
            if reply.status == BUSY:
                deadline = time.monotonic() + AWAY_PATIENCE_S
            elif reply.status not in AWAY or time.monotonic() > deadline:
                return line.result(reply.status, reply.headers.get("x-request-id", ""), _json(text))
        await asyncio.sleep(pause_s * random.uniform(0.5, 1.5))
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


def _body(line: Line, folder: Path) -> bytes:
    body, line.body = line.body, {}  # so that its files are held only once
    embed_files(body, folder)
    return json.dumps(body).encode()


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # a proxy's page
        return text[:1000]
