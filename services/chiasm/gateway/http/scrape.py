"""The text of /metrics: the gateway's own, and under `chiasm serve` the other services' too."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import aiohttp
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from chiasm.runtime.concurrency import gather

TIMEOUT_S = 3


async def scrape(others: Sequence[str]) -> bytes:
    """Merges our metrics with those of `others` (SERVICE=HOST:PORT), skipping any that are down."""
    own = generate_latest()
    if not others:
        return own
    services, addresses = zip(*(other.split("=") for other in others), strict=True)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session:
        texts = await gather(_fetch(session, address) for address in addresses)
    pages = [("gateway", own.decode()), *zip(services, texts, strict=True)]
    return await asyncio.to_thread(generate_latest, _Merged(pages))


async def _fetch(session: aiohttp.ClientSession, address: str) -> str:
    try:
        async with session.get(f"http://{address}/metrics", raise_for_status=True) as response:
            return await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return ""


@dataclass
class _Merged:
    """A collector over several services' pages, which labels each sample with its origin."""

    pages: list[tuple[str, str]]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        replicas: Counter[str] = Counter()
        for service, text in self.pages:
            origin = {"service": service, "replica": str(replicas[service])}
            replicas[service] += 1
            for family in text_string_to_metric_families(text):
                samples = [s._replace(labels=s.labels | origin) for s in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        return merged.values()
