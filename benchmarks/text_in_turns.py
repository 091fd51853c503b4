"""Text alone, with both servers up and taking turns of seconds, so that drift hits both alike."""

import asyncio
from dataclasses import replace

from benchmarks import ratios, sides
from benchmarks.versus_stock import TEXT, Client
from chiasm_loadtest.run import Server
from tests.support.processes import RedisServer

TURNS = 7


async def tokens_per_second(running, concurrency, turn):
    plan = replace(TEXT, seed=100 * concurrency + turn)
    async with Server.reach(running.urls[0]) as server:
        rate = await Client([server], {}).per_second(plan, concurrency, concurrency)
    return rate * plan.output_tokens


def main():
    with (
        RedisServer() as redis,
        sides.Stock().start(1) as stock,
        sides.Chiasm(redis).start(1) as chiasm,
        ratios.reporting_steal(),
    ):
        ratios.heading("Text-only tokens/s", "Stock vLLM", "Chiasm", "Ratio")
        for concurrency in (1, 16):
            turns = [
                [asyncio.run(tokens_per_second(side, concurrency, n)) for side in (stock, chiasm)]
                for n in range(TURNS)
            ]
            ratios.row(f"{concurrency} at once", *zip(*turns, strict=True), higher_is_better=True)


if __name__ == "__main__":
    main()
