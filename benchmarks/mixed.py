"""The highest rate at which two replicas keep a mix of work within its latency limits.

Stock runs behind vllm-router, and passes a rate if any of the router's policies does.

A run is 30 requests at random times: two agents with five screenshots each, two documents of three
pages with four readers each, four new photos and eight texts. Each rate is tried once.
"""

import argparse
import asyncio
import math
import random
from collections import Counter
from functools import partial
from itertools import count

from benchmarks import ratios, sides
from benchmarks.versus_stock import Client
from chiasm_loadtest import scenarios
from chiasm_loadtest.plan import LoadSpec, Scenario
from chiasm_loadtest.run import Server
from tests.support.processes import RedisServer

# Each session's kind and number of requests.
SESSIONS = [("agent", 5)] * 2 + [("document", 4)] * 2 + [("photo", 1)] * 4 + [("text", 1)] * 8
# On two cores, stock takes a third of the first limit for an agent's turn with nothing else to do.
FIRST_TOKEN_LIMIT_S, TOKEN_LIMIT_S, ATTAINMENT = 25, 0.5, 0.9
OUTPUT_TOKENS = 24
FIVE_TILES = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
seeds = count(1)  # each run has its own pictures, so that it finds nothing cached


def request(side, kind, session, turn, seed):
    """Its plan and its messages."""
    plan = partial(LoadSpec.of, seed=seed, output_tokens=OUTPUT_TOKENS)
    small = partial(plan, detail="low", extra_body=side.low_detail)
    if kind == "agent":  # it shows its latest screen, of which a corner has changed
        own = plan(Scenario.SCREENSHOTS, extra_body=FIVE_TILES)
        return own, scenarios.messages(own, session, [f"Clicked {n}." for n in range(turn)])
    own = {
        "document": small(Scenario.DOCUMENTS, images=3),
        "photo": small(Scenario.NEW_IMAGES),
        "text": plan(Scenario.TEXT),
    }[kind]
    (message,) = scenarios.messages(own, session, [])
    message["content"][-1]["text"] += f" I am reader {turn}."
    return own, [message]


def trace(repeats):
    """Poisson arrivals at one a second, the same for every side: time, kind, session and turn."""
    chance, turns, now = random.Random(0), Counter(), 0
    order = [(k, s) for s, (k, length) in enumerate(SESSIONS * repeats) for _ in range(length)]
    chance.shuffle(order)
    gaps = [chance.expovariate(1) for _ in order]
    for gap, (kind, session) in zip(gaps, order, strict=True):
        yield now, kind, session, turns[session]
        turns[session] += 1
        now += gap * len(gaps) / sum(gaps)


class TooSlow(Exception):
    pass


async def meets_limits(side, url, rate, repeats):
    arrivals, seed, missed = list(trace(repeats)), next(seeds), Counter()

    async def ask(start_s, kind, session_id, body):
        await asyncio.sleep(start_s)
        sample = await client.send(body, session_id)
        first, last = sample.token_times[0], sample.token_times[-1]
        if first > FIRST_TOKEN_LIMIT_S:
            missed[f"{kind}, first token"] += 1
        elif (last - first) / (OUTPUT_TOKENS - 1) > TOKEN_LIMIT_S:
            missed[f"{kind}, later tokens"] += 1
        if (len(arrivals) - missed.total()) / len(arrivals) < ATTAINMENT:
            raise TooSlow

    passed = True
    async with Server.reach(url) as server:
        client = Client(server, {})
        bodies = [server.body(*request(side, *arrival[1:], seed)) for arrival in arrivals]
        try:
            async with asyncio.TaskGroup() as group:
                for (time, kind, session, _), body in zip(arrivals, bodies, strict=True):
                    group.create_task(ask(time / rate, kind, f"{seed}-{session}", body))
        except* TooSlow:
            passed = False
        # A few more answers wait for the abandoned work to end.
        texts = (server.body(*request(side, "text", n, 0, -seed)) for n in range(4))
        await asyncio.gather(*map(client.send, texts))
    print(f"  {rate:.3f} a second: {'passed' if passed else 'failed'}, late {dict(missed)}")
    return passed


def search(passes, rate, num_steps):
    """The highest rate that passed, and the lowest that failed."""
    passed, failed = 0, math.inf
    for _ in range(num_steps):
        passed, failed = (rate, failed) if passes(rate) else (passed, rate)
        if passed and failed < math.inf:
            rate = math.sqrt(passed * failed)
        else:
            rate *= 1.5 if passed else 1 / 1.5
    return passed, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=0.2, help="to try first on stock")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1, help="of the 30 requests in a run")
    options = parser.parse_args()

    def run(side, url, rate):
        return asyncio.run(meets_limits(side, url, rate, options.repeats))

    def behind_router(rate, policy):
        print(f"Stock, {policy}", end=":", flush=True)
        with sides.Router(running.processes, policy) as router:
            return run(sides.Stock, router.wait_ready().url, rate)

    def with_any_policy(rate):
        return any(behind_router(rate, policy) for policy in sides.Router.POLICIES)

    print(ratios.processor())
    with sides.Stock().start(2) as running:
        theirs = search(with_any_policy, options.rate, options.steps)
    print("Chiasm:")
    with RedisServer() as redis, sides.Chiasm(redis).start(2) as running:
        first = 2 * theirs[0] or options.rate
        ours = search(partial(run, sides.Chiasm, running.url), first, options.steps)
    ratios.heading("Requests/s", "Highest that passed", "Lowest that failed")
    for name, (passed, failed) in (("Stock vLLM", theirs), ("Chiasm", ours)):
        print(f"| {name} | {passed:.3f} | {failed:.3f} |")


if __name__ == "__main__":
    main()
