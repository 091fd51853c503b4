"""Sends a batch's lines, and waits out the server's refusals."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from typing import Any

import aiohttp

from chiasm.gateway.batches.lines import Line
from chiasm.runtime.concurrency import gather
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import StartupError
from chiasm.tools.batch.ledger import Ledger, Served
from chiasm.tools.local_files import Folders, embed_files

BUSY, AWAY = 429, (502, 503, 504)
UNAVAILABLE_TIMEOUT_S = 600  # long enough for a decoder to restart
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 5
TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)


def _session(api_key: str) -> aiohttp.ClientSession:
    headers = {"content-type": "application/json"}
    headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(headers=headers, connector=connector, timeout=TIMEOUT)


async def send_all(
    ledger: Ledger, url: str, api_key: str, concurrency: int, progress: Callable[[], None]
) -> None:
    lines = ledger.unanswered()
    async with _session(api_key) as session:

        async def work() -> None:
            for line in lines:
                ledger.write(await _result(session, url, line, ledger))
                progress()

        await gather(work() for _ in range(concurrency))


async def ask_what_is_served(url: str, api_key: str, ledger: Ledger) -> Served:
    """Waits until the server has the models that the lines ask for. A wrong address or key would
    fail every line alike."""
    deadline = time.monotonic() + UNAVAILABLE_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            async with _session(api_key) as session, session.get(f"{url}/v1/models") as reply:
                text = await reply.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise StartupError(f"cannot reach {url}: {error}") from None
        if not reply.ok and reply.status not in (BUSY, *AWAY):
            raise StartupError(f"{reply.url} answered {reply.status}: {text:.300}")
        cards = listing.get("data", []) if isinstance(listing := _json(text), dict) else []
        wanted = [card for card in cards if ledger.asks_for(card["id"])]
        wanted += cards[:1] if ledger.asks_for("") else []
        if reply.ok and all(card.get("weights_id", "") is not None for card in wanted):
            return {card["id"]: card.get("weights_id") for card in cards}
        await asyncio.sleep(1)
    raise StartupError(f"{url} has no decoder that is ready")


async def _result(
    session: aiohttp.ClientSession, url: str, line: Line, ledger: Ledger
) -> dict[str, Any]:
    if line.problem:
        return line.failure("invalid_line", line.problem)
    try:
        body = await asyncio.to_thread(_body, line, ledger.folders)
    except StartupError as error:
        return line.failure("unreadable_file", str(error))
    pause_s, deadline = FIRST_PAUSE_S, time.monotonic() + UNAVAILABLE_TIMEOUT_S
    while True:
        try:
            async with session.post(url + line.route, data=body) as reply:
                text = await reply.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            if time.monotonic() > deadline:
                raise StartupError(f"lost {url} ({error}); run this again to resume") from None
        else:
            if reply.status == BUSY:
                deadline = time.monotonic() + UNAVAILABLE_TIMEOUT_S
            elif reply.status not in AWAY or time.monotonic() > deadline:
                request_id = reply.headers.get("x-request-id", "")
                answer = _json(text)
                provenance = line.provenance(ledger.weights_of(answer))
                return line.result(reply.status, request_id, answer) | provenance
        await asyncio.sleep(pause_s * random.uniform(0.5, 1.5))
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


def _body(line: Line, folders: Folders) -> bytes:
    def read(place: str) -> bytes:
        line.files[place] = digest(file := folders.read(place)).hex()
        return file

    body, line.body = line.body, {}  # so that its files are held only once
    embed_files(body, read)
    return json.dumps(body).encode()


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # a proxy's page
        return text[:1000]
