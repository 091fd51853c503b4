"""Stock vLLM and Chiasm in turn, on the same cores or GPU, with SmolVLM2-256M.

Both run in float32, with the same context and KV cache. On a new replica, Chiasm has the Redis that
an earlier one filled. Stock gets a PDF's pages as images. Answers that differ are printed.
"""

import argparse
import asyncio
import re
import sys
import time
import zlib
from dataclasses import replace
from itertools import pairwise

import aiohttp
import torch

from benchmarks import documents, ratios, sides
from chiasm_loadtest import arrivals, scenarios
from chiasm_loadtest.client import send
from chiasm_loadtest.plan import LoadSpec, Scenario
from chiasm_loadtest.run import Server
from tests.support.processes import RedisServer

TEXT = LoadSpec(Scenario.TEXT, output_tokens=64)
PHOTO = LoadSpec(Scenario.NEW_IMAGES, image_size=(1920, 1080), output_tokens=8)
SCREEN = LoadSpec.of(Scenario.SCREENSHOTS, output_tokens=8)
REPEATS = LoadSpec(Scenario.REPEATS, detail="low", image_size=(640, 480), output_tokens=16)

# Each figure's label, and whether more is better.
FIGURES = {
    "pause": ("Longest pause in a text stream while a new photo arrives, s", False),
    "seen": ("First token, image seen by a replica that is gone, s", False),
    "corner": ("First token, 1080p screenshot with one corner changed, s", False),
    "turn 10": ("First token, turn 10 of an agent whose screen changes in one corner, s", False),
    "revised": ("First token, ten pages with one revised, on a new replica, s", False),
    "repeats": ("Requests/s, 50 over 10 images, two replicas", True),
    "memory": ("Total memory (PSS), GiB", False),
    "ready": ("Time to ready, s", False),
    "again": ("First token, the same request again, s", False),
    "busy": ("First token, new photo beside a text stream, s", False),
}


class Client:
    def __init__(self, server, answers):
        self._server, self.answers = server, answers

    def body(self, plan, number=0, earlier=()):
        return self._server.body(plan, scenarios.messages(plan, number, earlier))

    def document(self, side, revised):
        plan = replace(SCREEN, extra_body=side.low_detail)
        return self._server.body(plan, side.show_document(documents.report(revised)))

    async def send(self, body, session_id=None):
        """By default, requests that begin with the same picture are one session to a router."""
        picture = re.search(rb'data:[^"]*', body)
        session_id = session_id or zlib.crc32(picture[0] if picture else body)
        headers = {"Content-Type": "application/json", "X-Session-ID": str(session_id)}
        route = f"{self._server.url}/chat/completions"
        async with aiohttp.ClientSession(headers=headers) as session:
            sample = await send(session, route, body, time.perf_counter())
        assert sample.failure is None, sample.complaint
        return sample

    async def first_token(self, name, body):
        sample = await self.send(body)
        self.answers[name] = sample.answer
        return sample.token_times[0]

    async def per_second(self, plan, requests, concurrency):
        async def converse(number, body, planned):
            self.answers[plan.scenario, plan.seed, number] = (await self.send(body)).answer

        began = time.perf_counter()
        await arrivals.at_concurrency(
            range(requests), concurrency, lambda n: self.body(plan, n), converse
        )
        return requests / (time.perf_counter() - began)

    async def pause(self):
        """The text stream's longest gap, and the photo's time to its first token."""
        counting = [{"role": "user", "content": "Count on: 1, 2, 3, 4, 5, 6,"}]
        server, photo, times = self._server, self.body(PHOTO), []
        # Only one token is allowed, so that every token has text and an event.
        endless = replace(TEXT, output_tokens=4000, extra_body={"logit_bias": {"1000": 100}})
        route = f"{server.url}/chat/completions"
        async with server.session.post(route, data=server.body(endless, counting)) as stream:
            answer = None
            async for line in stream.content:
                if line.startswith(b"data:"):
                    times.append(time.perf_counter())
                if len(times) == 10 and not answer:
                    answer = asyncio.create_task(self.first_token("photo", photo))
                if answer and answer.done():
                    break
        assert answer.done(), "the text ended before the photo was answered"
        return max(later - earlier for earlier, later in pairwise(times[5:])), answer.result()


async def one_replica(client, side, running):
    warm_up = replace(REPEATS, seed=1, extra_body=side.low_detail)
    await client.send(client.body(warm_up))
    figures = {"ready": running.seconds_to_ready}
    await client.first_token("new", client.body(SCREEN))
    figures["again"] = await client.first_token("again", client.body(SCREEN))
    figures["corner"] = await client.first_token("corner", client.body(SCREEN, 0, ["Done."]))
    steps = [f"I have clicked button {number}." for number in range(1, 10)]
    figures["turn 10"] = await client.first_token("turn 10", client.body(SCREEN, 0, steps))
    if isinstance(side, sides.Chiasm):  # a stock replica would take its caches with it
        await client.send(client.document(side, revised=False))
    figures["pause"], figures["busy"] = await client.pause()
    return figures | {"memory": running.pss_bytes() / 2**30}


async def two_replicas(client, side, running):
    """Both replicas are new. The single one before them saw the screenshot and the document."""
    rate = await client.per_second(replace(REPEATS, extra_body=side.low_detail), 50, 8)
    return {
        "repeats": rate,
        "seen": await client.first_token("seen", client.body(SCREEN)),
        "revised": await client.first_token("revised", client.document(side, revised=True)),
    }


async def measure(phase, side, running, answers):
    async with Server.reach(running.url) as server:
        return await phase(Client(server, answers), side, running)


def one_round(side, answers):
    figures = {}
    for replicas, phase in ((1, one_replica), (2, two_replicas)):
        with side.start(replicas) as running:
            figures |= asyncio.run(measure(phase, side, running, answers))
    print(type(side).__name__, {k: round(v, 3) for k, v in figures.items()}, file=sys.stderr)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    theirs, ours, their_answers, our_answers = [], [], {}, {}
    for _ in range(parser.parse_args().rounds):
        with RedisServer() as redis, ratios.reporting_steal():
            theirs.append(one_round(sides.Stock(), their_answers))
            ours.append(one_round(sides.Chiasm(redis), our_answers))

    print(torch.cuda.get_device_name() if sides.ON_GPU else ratios.processor())
    ratios.heading("Work", "Stock vLLM", "Chiasm", "Ratio")
    for name, (label, more_is_better) in FIGURES.items():
        columns = ([figures[name] for figures in side] for side in (theirs, ours))
        ratios.row(label, *columns, higher_is_better=more_is_better)
    differing = [name for name, answer in our_answers.items() if their_answers[name] != answer]
    print(f"\n{len(our_answers) - len(differing)} of {len(our_answers)} answers are the same.")
    for name in differing:
        print(f"{name}: stock {their_answers[name]!r}, Chiasm {our_answers[name]!r}")


if __name__ == "__main__":
    main()
