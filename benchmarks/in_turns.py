"""Work in which the sides are close. All stay up and take turns, so that drift hits each alike."""

import asyncio
from dataclasses import replace

from benchmarks import ratios, sides
from benchmarks.versus_stock import PHOTO, TEXT, Client
from chiasm_loadtest.run import Server
from tests.support.processes import RedisServer

TEXT_TURNS, PHOTO_TURNS = 7, 3


async def tokens_per_second(running, concurrency, turn):
    plan = replace(TEXT, seed=100 * concurrency + turn)
    async with Server.reach(running.url) as server:
        rate = await Client(server, {}).per_second(plan, concurrency, concurrency)
    return rate * plan.output_tokens


async def first_token(running, turn):
    async with Server.reach(running.url) as server:
        client = Client(server, {})
        return await client.first_token("photo", client.body(replace(PHOTO, seed=turn)))


def main():
    with (
        RedisServer() as redis,
        sides.Stock().start(1) as stock,
        sides.Chiasm(redis).start(1) as tuned,
        sides.Chiasm(redis, encoder_impl="vllm").start(1) as generic,
        ratios.reporting_steal(),
    ):
        ratios.heading("Work", "Stock vLLM", "Chiasm", "Ratio")
        for concurrency in (1, 16):
            turns = [
                [asyncio.run(tokens_per_second(side, concurrency, n)) for side in (stock, tuned)]
                for n in range(TEXT_TURNS)
            ]
            label = f"Text-only tokens/s, {concurrency} at once"
            ratios.row(label, *zip(*turns, strict=True), higher_is_better=True)
        turns = [
            [asyncio.run(first_token(side, n)) for side in (stock, tuned, generic)]
            for n in range(PHOTO_TURNS)
        ]
        theirs, with_our_tower, with_vllms = zip(*turns, strict=True)
        ratios.row("First token, new 1080p photo, s", theirs, with_our_tower)
        ratios.row("The same with vLLM's tower, s", theirs, with_vllms)


if __name__ == "__main__":
    main()
