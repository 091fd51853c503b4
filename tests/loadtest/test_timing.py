"""The load test's clock, in virtual time. Expected values follow from the server's delays."""

import asyncio
import statistics
from itertools import pairwise

import pytest

from chiasm_loadtest.plan import LoadSpec, Scenario
from chiasm_loadtest.results import remarks
from chiasm_loadtest.sweep import sweep


def measure(simulated, **settings):
    return simulated.run(simulated.client.measure(LoadSpec.of(Scenario.TEXT, **settings)))


def test_latencies_and_throughput_are_the_servers(simulated):
    simulated.first_token_s, simulated.gap_s = 0.4, 0.1
    figures = measure(simulated, requests=9, concurrency=3, output_tokens=5)

    for name, ms in {"ttft": 400, "tpot": 100, "itl": 100, "e2el": 800}.items():
        for statistic in ("mean", "median", "max"):
            assert figures[f"{statistic}_{name}_ms"] == pytest.approx(ms)
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (63, 45)
    assert figures["output_throughput"] == pytest.approx(45 / (3 * 0.8))


def test_poisson_arrivals_do_not_wait_for_replies(simulated):
    simulated.first_token_s = 4
    figures = measure(simulated, requests=200, rate=100, output_tokens=1)

    assert figures["max_ttft_ms"] == pytest.approx(4000)
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(simulated.seen)]
    assert sum(gaps) < simulated.first_token_s
    # An exponential distribution's deviation equals its mean. The margin is for a sample of 200.
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.01, 0.01), rel=0.25)


def test_a_late_request_is_timed_from_its_planned_start(simulated):
    simulated.loop.thread_work_s = 0.05  # to build each body, while all are due at once
    figures = measure(simulated, requests=120, rate=1e6, output_tokens=1)

    late_ms = 1000 * (simulated.seen[-1][0] - simulated.seen[0][0])
    assert late_ms > 4000
    assert figures["max_ttft_ms"] == pytest.approx(late_ms, abs=1)
    assert f"{late_ms:.0f} ms late" in " ".join(remarks(figures))


def test_goodput_counts_the_requests_within_the_limits(simulated):
    simulated.first_token_s, simulated.slots = 0.5, asyncio.Semaphore(2)
    load = {"requests": 4, "output_tokens": 1, "limits_ms": {"ttft": 900}}  # two take a second
    figures = measure(simulated, **load)

    assert (figures["passed"], figures["attainment"]) == (False, 0.5)
    assert (figures["request_throughput"], figures["request_goodput"]) == pytest.approx((4, 2))
    assert measure(simulated, **load, attainment=0.5)["passed"]


def test_a_sweep_closes_in_on_what_the_server_can_take(simulated):
    simulated.first_token_s, simulated.slots = 0.05, asyncio.Semaphore(1)  # 20 requests a second
    plan = LoadSpec.of(
        Scenario.TEXT, rate=14, requests=400, output_tokens=1, limits_ms={"ttft": 3000}
    )
    figures = simulated.run(sweep(simulated.client, plan, 3))

    # The rate doubles to 28, which leaves a backlog of 400 / 20 - 400 / 28 = 5.7 seconds. Then
    # comes the geometric mean, 19.8.
    steps = figures["sweep"]
    assert [step["request_rate"] for step in steps] == pytest.approx([14, 28, 14 * 2**0.5])
    assert [step["passed"] for step in steps] == [True, False, True]
    assert figures["highest_rate"] == steps[2]["request_rate"]


def test_no_step_of_a_sweep_repeats_a_request(simulated):
    simulated.first_token_s = 0.05
    plan = LoadSpec.of(
        Scenario.TEXT, rate=12, requests=40, output_tokens=1, limits_ms={"ttft": 700}
    )
    simulated.run(sweep(simulated.client, plan, 4))
    assert len({str(body) for _, body in simulated.seen}) == 160
