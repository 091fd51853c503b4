"""The text of /metrics: the gateway's own, and under `chiasm serve` the other services' too."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import aiohttp
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from chiasm.gateway.fleet.variant import Variant
from chiasm.runtime.concurrency import gather

TIMEOUT_S = 3


async def scrape(variants: Sequence[Variant]) -> bytes:
    """Merges our metrics with those of the variants' --merge-metrics, skipping any that is down."""
    own = generate_latest()
    origins, addresses = [{"service": "gateway", "replica": "0"}], []
    for variant in variants:
        replicas = Counter[str]()
        for other in variant.listed.settings.merge_metrics:
            service, address = other.split("=")
            replica = {"service": service, "replica": str(replicas[service])}
            origins.append(replica | variant.owner._asdict())
            addresses.append(address)
            replicas[service] += 1
    if not addresses:
        return own
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session:
        texts = await gather(_fetch(session, address) for address in addresses)
    pages = list(zip(origins, [own.decode(), *texts], strict=True))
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

    pages: list[tuple[dict[str, str], str]]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for origin, text in self.pages:
            for family in text_string_to_metric_families(text):
                samples = [s._replace(labels=s.labels | origin) for s in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        return merged.values()
