"""One plan, run against one server."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

import aiohttp
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from yarl import URL

from chiasm_loadtest import arrivals, client, figures, memory, scenarios
from chiasm_loadtest.mix import Mix
from chiasm_loadtest.plan import LoadSpec, LoadTestError


@dataclass
class Server:
    session: aiohttp.ClientSession
    url: str  # ends in /v1
    mix: Mix
    metrics_urls: Sequence[str] = ()
    # Once set, no more requests are sent, and a run ends with the figures of those that were.
    stop: asyncio.Event = field(default_factory=asyncio.Event)

    @classmethod
    @asynccontextmanager
    async def reach(
        cls,
        url: str,
        model: str | None = None,
        api_key: str = "",
        timeout_s: float = 600,
        wait_s: float = 0,
    ) -> AsyncIterator["Server"]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        async with aiohttp.ClientSession(
            # A connection for each request: kept-alive ones pin the load to the pods first reached.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(timeout_s),
            headers=headers,
        ) as session:
            yield cls(session, f"{url}/v1", await _mix(session, f"{url}/v1/models", model, wait_s))

    @property
    def model(self) -> str:
        return ",".join(self.mix.weights)

    def body(
        self,
        plan: LoadSpec,
        messages: list[scenarios.Message],
        model: str = "",
        previous_id: str | None = None,
    ) -> bytes:
        fields: dict[str, Any] = {"model": model or self.model}
        if plan.stored:
            fields |= {"input": messages, "max_output_tokens": plan.output_tokens}
            fields |= {"store": True, "previous_response_id": previous_id}
        else:
            fields |= {"messages": messages, "max_tokens": plan.output_tokens}
            fields |= {"stream_options": {"include_usage": True}}
        fields |= {"temperature": 0, "ignore_eos": True, "stream": True}
        fields |= {"truncation": "auto" if plan.truncate else None, **plan.extra_body}
        return json.dumps({k: v for k, v in fields.items() if v is not None}).encode()

    async def send(
        self, body: bytes, planned: float, retries: int = 0, *, stored: bool = False
    ) -> client.Sample:
        route = "responses" if stored else "chat/completions"
        return await client.send(self.session, f"{self.url}/{route}", body, planned, retries)

    async def measure(self, plan: LoadSpec) -> dict[str, Any]:
        readings: dict[str, list[tuple[float, float]]] = {}
        recording = asyncio.create_task(memory.record(self.metrics_urls, readings))
        try:
            samples = await self._send_all(plan)
        finally:
            recording.cancel()
            await asyncio.wait([recording])
        if not samples:
            raise LoadTestError("stopped before any request was sent")
        return {
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "model_id": self.model,
            "url": str(URL(self.url).with_user(None)),  # without any password
            "server_version": await self._version(),
            "request_rate": plan.rate,
            "max_concurrency": None if plan.rate else plan.concurrency,
            "plan": asdict(plan) | {"files": len(plan.files)},
            **figures.summarise(plan, samples),
            "memory_bytes": readings,
        }

    async def _version(self) -> str | None:
        """Chiasm and vLLM both have this route."""
        url, soon = f"{self.url.removesuffix('/v1')}/version", aiohttp.ClientTimeout(5)
        with suppress(aiohttp.ClientError, TimeoutError, LookupError, ValueError, TypeError):
            async with self.session.get(url, raise_for_status=True, timeout=soon) as response:
                return str((await response.json())["version"])[:100]
        return None

    async def _send_all(self, plan: LoadSpec) -> list[client.Sample]:
        samples: list[client.Sample] = []
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        progress = Progress(*columns, "{task.fields[news]}", console=Console(stderr=True))
        load = f"{plan.rate:.3g} a second" if plan.rate else f"{plan.concurrency} at once"
        bar = progress.add_task(f"{plan.scenario}, {load}", total=plan.requests, news="")
        num_failed = 0

        def build(number: int, earlier: Sequence[client.Sample] = ()) -> bytes:
            model, own = self.mix.pick(plan, number)
            if not plan.stored:
                answers = [sample.answer for sample in earlier]
                return self.body(own, scenarios.messages(own, number, answers), model)
            previous = next((s.response_id for s in reversed(earlier) if s.response_id), None)
            return self.body(own, [scenarios.new_item(own, number, len(earlier))], model, previous)

        async def converse(number: int, body: bytes, planned: float) -> None:
            nonlocal num_failed
            earlier: list[client.Sample] = []
            model, own = self.mix.pick(plan, number)
            for turn in range(min(plan.turns, plan.requests - number * plan.turns)):
                if self.stop.is_set():
                    return
                if turn:
                    body = await asyncio.to_thread(build, number, earlier)
                    planned = time.perf_counter()
                sample = await self.send(body, planned, plan.retries, stored=plan.stored)
                sample.model, sample.has_media = model, scenarios.has_media(own, number)
                samples.append(sample)
                earlier.append(sample)
                num_failed += bool(sample.failure)
                progress.update(
                    bar, advance=1, news=f"{num_failed} failed, last {sample.end:.2f} s"
                )

        everyone = range(math.ceil(plan.requests / plan.turns))
        numbers = takewhile(lambda _: not self.stop.is_set(), everyone)
        with progress:
            if plan.rate:
                await arrivals.at_rate(numbers, plan.rate / plan.turns, plan.seed, build, converse)
            else:
                await arrivals.at_concurrency(numbers, plan.concurrency, build, converse)
        return samples


async def _mix(session: aiohttp.ClientSession, url: str, model: str | None, wait_s: float) -> Mix:
    """Waits for the server, and then for those of its models that say that they are starting."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            async with session.get(url, raise_for_status=True) as response:
                cards = (await response.json())["data"]
            mix = Mix.of(model, cards)
            is_ready = all(card.get("ready", True) for card in cards if card["id"] in mix.weights)
            if is_ready or time.monotonic() >= deadline:
                return mix
        except (aiohttp.ClientError, TimeoutError, LookupError, ValueError, TypeError) as error:
            if time.monotonic() >= deadline:
                raise LoadTestError(f"cannot list the models at {url}: {error}") from None
        await asyncio.sleep(1)
