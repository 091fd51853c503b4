"""What a batch costs live requests, how fast it runs alone, and the memory that it takes.

Live requests come one at a time, alone and beside a batch of the same kind: 200 of text, and 40
with a new photo at low detail. Alone, a batch is compared with the load test at 16 and 64 at once.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import ratios, sides
from benchmarks.versus_stock import Client
from chiasm.runtime.tenancy import LIVE_MEMORY_S
from chiasm_loadtest import scenarios
from chiasm_loadtest.plan import LoadSpec, Scenario
from chiasm_loadtest.run import Server
from tests.support.batches import line, once, submit
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Gateway, Serve
from tests.support.scripted import ScriptedDecoder

TEXT = LoadSpec(Scenario.TEXT, output_tokens=16)
PHOTOS = LoadSpec(Scenario.NEW_IMAGES, image_size=(640, 480), detail="low", output_tokens=16)
# Each load, with the number of its live requests and of the lines whose throughput is measured.
LOADS = {"Text": (TEXT, 200, 256), "New photos": (PHOTOS, 40, 64)}
CONCURRENCIES = (16, 64)


def lines_of(plan, count, model):
    fields = {"model": model, "max_tokens": plan.output_tokens, "ignore_eos": True}
    return [
        line(n, messages=scenarios.messages(plan, n, ()), temperature=0, **fields)
        for n in range(count)
    ]


def with_client(url, work):
    async def run():
        async with Server.reach(url) as server:
            return await work(Client(server, {}))

    return asyncio.run(run())


def first_tokens(url, plan, count):
    """One request at a time, with pauses in which a batch takes the machine back."""

    async def work(client):
        chance, times = random.Random(0), []
        for number in range(count):
            await asyncio.sleep(chance.uniform(0.1, 0.9))
            times.append(await client.first_token(number, client.body(plan, number)))
        return times

    return np.percentile(with_client(url, work), [50, 99])


def latency(serve, name):
    plan, count, _ = LOADS[name]
    alone = first_tokens(serve.url, replace(plan, seed=1, output_tokens=1), count)
    batch = submit(serve, lines_of(replace(plan, seed=2), 10 * count, serve.model))
    once(serve, batch, lambda batch: batch.status == "in_progress")
    time.sleep(5)
    began, before = time.perf_counter(), serve.metric("chiasm_requests_total")
    beside = first_tokens(serve.url, replace(plan, seed=3, output_tokens=1), count)
    pace = (serve.metric("chiasm_requests_total") - before - count) / (time.perf_counter() - began)
    print(f"| {name}: the batch's lines/s meanwhile | | {pace:.2f} | |")
    assert serve.client.batches.cancel(batch.id).status == "cancelling", "it ended too soon"
    once(serve, batch)
    for percentile, a, b in zip(("median", "99th percentile"), alone, beside, strict=True):
        print(f"| {name}: first token, {percentile}, s | {a:.2f} | {b:.2f} | {b / a:.2f} |")


def throughput(serve, name):
    plan, _, count = LOADS[name]
    best = max(
        with_client(serve.url, lambda c, n=n: c.per_second(replace(plan, seed=n), count, n))
        for n in CONCURRENCIES
    )
    time.sleep(LIVE_MEMORY_S)
    lines, began = lines_of(replace(plan, seed=4), count, serve.model), time.perf_counter()
    assert once(serve, submit(serve, lines), timeout_s=3600).request_counts.completed == count
    own = count / (time.perf_counter() - began)
    print(f"| {name}: requests/s | {best:.2f} | {own:.2f} | {own / best:.2f} |", flush=True)


def peak_mib(folder, model, count):
    """Of a new gateway, over a scripted decoder."""
    with ScriptedDecoder(model) as decoder:
        options = {"decoder_peers": decoder.address, "served_model_name": "chat"}
        with Gateway(model, data_dir=folder / str(count), log_level="warning", **options) as front:
            front.wait_for_decoders()
            batch = once(front, submit(front, map(line, range(count))), timeout_s=3600)
            assert batch.request_counts.completed == count, json.dumps(batch.to_dict())
            status = Path(f"/proc/{front.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def main():
    parts = ["latency", "throughput", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    chosen = parser.parse_args().only
    print(ratios.processor())
    with tempfile.TemporaryDirectory() as name:
        if measures := [m for m in (latency, throughput) if m.__name__ in chosen]:
            options = sides.SHARED | {"data_dir": name, "log_level": "warning"}
            with Serve(sides.model_folder(), **options) as serve:
                first_tokens(serve.wait_ready().url, PHOTOS, 2)
                ratios.heading("Work", "Live requests alone", "With or as a batch", "Ratio")
                for measure in measures:
                    for load in LOADS:
                        measure(serve, load)
        if "memory" in chosen:
            model = write_checkpoint("smolvlm", Path(name, "model"))
            for count in (5_000, 50_000):
                print(f"{count:,} lines: {peak_mib(Path(name), model, count):.0f} MiB at the peak")


if __name__ == "__main__":
    main()
