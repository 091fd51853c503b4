"""A gateway's CPU time for a request, with one model and with 20 models of 10 decoders each."""

import asyncio
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import psutil

from benchmarks import ratios
from tests.support.checkpoints import write_checkpoint
from tests.support.fleet import FleetGateway, entry
from tests.support.processes import wait_until
from tests.support.replies import CHAT
from tests.support.scripted import ScriptedDecoder

MODELS, DECODERS = 20, 10
REQUESTS, AT_ONCE, TOKENS, ROUNDS = 600, 16, 64, 7


async def load(gateway, num_models):
    numbers = iter(range(REQUESTS))

    async def ask(session):
        for n in numbers:
            messages = [{"role": "user", "content": f"Question {n}"}]
            body = {"model": f"m{n % num_models}", "messages": messages, "stream": True}
            async with session.post(gateway.url + CHAT, data=json.dumps(body)) as reply:
                assert (await reply.read()).count(b" one") == TOKENS

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(ask(session) for _ in range(AT_ONCE)))


def cpu_ms(gateway, num_models):
    process = psutil.Process(gateway.process.pid)
    before = sum(process.cpu_times()[:2])
    asyncio.run(load(gateway, num_models))
    return 1000 * (sum(process.cpu_times()[:2]) - before) / REQUESTS


def started(folder, pools, running):
    folder.mkdir()
    models = [
        entry(pool[0], f"m{n}", decoder_peers=[decoder.address for decoder in pool])
        for n, pool in enumerate(pools)
    ]
    gateway = running.enter_context(FleetGateway(folder, models))
    gateway.wait_for(*(model["id"] for model in models))
    total = sum(map(len, pools))
    wait_until(lambda: gateway.metric("chiasm_peers", role="decoder", state="ready") == total, 60)
    return gateway


def main():
    print(ratios.processor())
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        folder = Path(name)
        model = write_checkpoint("smolvlm", folder / "model")
        pools = [[ScriptedDecoder(model) for _ in range(DECODERS)] for _ in range(MODELS)]
        for decoder in (decoder for pool in pools for decoder in pool):
            decoder.says(" one" * TOKENS)
        running.enter_context(ScriptedDecoder.together([d for pool in pools for d in pool]))
        shapes = {(1, 1): [pools[0][:1]], (1, DECODERS): pools[:1], (MODELS, DECODERS): pools}
        gateways = {shape: started(folder / str(shape), shapes[shape], running) for shape in shapes}
        rounds = [{s: cpu_ms(g, s[0]) for s, g in gateways.items()} for _ in range(ROUNDS + 1)][1:]
        memory = {s: psutil.Process(g.process.pid).memory_info().rss for s, g in gateways.items()}

    ratios.heading("Models", "Decoders", "CPU for a request, ms", "Against the first", "MiB")
    for shape in shapes:
        ratio = statistics.median(one[shape] / one[1, 1] for one in rounds)
        times = ratios.spread([one[shape] for one in rounds])
        counts = f"{shape[0]} | {shape[0] * shape[1]}"
        print(f"| {counts} | {times} | {ratio:.2f} | {memory[shape] >> 20} |")


if __name__ == "__main__":
    main()
