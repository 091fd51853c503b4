"""A Chiasm server's memory over time, from its metrics. Other servers give none."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

METRIC = "chiasm_process_resident_memory_bytes"
CHILDREN_METRIC = "chiasm_children_resident_memory_bytes"
INTERVAL_S = 2
MAX_READINGS = 500


async def record(urls: Sequence[str], readings: dict[str, list[tuple[float, float]]]) -> None:
    """Adds seconds and bytes to each service's readings, until it is cancelled."""
    began, interval = time.perf_counter(), INTERVAL_S
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as session:
        while urls:
            sizes: dict[str, float] = defaultdict(float)
            for url in urls:
                with suppress(aiohttp.ClientError, TimeoutError, ValueError):
                    for service, size in await _read(session, url):
                        sizes[service] += size
            for service, size in sizes.items():
                readings.setdefault(service, []).append(
                    (round(time.perf_counter() - began, 1), size)
                )
            if any(len(series) > MAX_READINGS for series in readings.values()):
                interval *= 2  # halve the resolution, so that a long run's result stays small
                for series in readings.values():
                    del series[1::2]
            await asyncio.sleep(interval)


async def _read(session: aiohttp.ClientSession, url: str) -> list[tuple[str, float]]:
    async with session.get(url, raise_for_status=True) as response:
        lines = (await response.text()).splitlines()
    wanted = "\n".join(line for line in lines if line.startswith((METRIC, CHILDREN_METRIC)))
    host, sizes = urlsplit(url).netloc.rpartition("@")[2], []
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            service = sample.labels.get("service", host)
            if sample.name == METRIC:
                sizes.append((service, sample.value))
            elif sample.value:
                kind = "engine" if service in ("decoder", "prefiller") else "workers"
                sizes.append((f"{service}'s {kind}", sample.value))
    return sizes
