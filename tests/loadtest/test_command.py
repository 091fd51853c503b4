import asyncio
import statistics
from itertools import pairwise

import pytest

from tests.support.photos import data_url, file_of, noise


def test_the_clock_agrees_with_the_servers_own(paced):
    paced.first_token_s, paced.gap_s = 0.4, 0.1
    figures = paced.loadtest(requests=9, concurrency=3, output_tokens=5).figures

    first, last = (1000 * statistics.median(times) for times in zip(*paced.own_times, strict=True))
    assert figures["median_ttft_ms"] == pytest.approx(first, rel=0.1)
    assert figures["median_e2el_ms"] == pytest.approx(last, rel=0.1)
    for name in ("tpot", "itl"):
        assert figures[f"median_{name}_ms"] == pytest.approx((last - first) / 4, rel=0.1)
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (63, 45)
    assert figures["output_throughput"] == pytest.approx(45 / (3 * last / 1000), rel=0.15)


def test_poisson_arrivals_do_not_wait_for_replies(paced):
    paced.first_token_s = 4
    figures = paced.loadtest(requests=200, rate=100, output_tokens=1).figures

    arrivals = [arrived for arrived, _ in paced.seen]
    assert arrivals[-1] - arrivals[0] < paced.first_token_s
    gaps = [b["start"] - a["start"] for a, b in pairwise(figures["requests"])]
    # An exponential distribution's deviation equals its mean.
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.01, 0.01), rel=0.25)


def test_a_late_request_is_timed_from_its_planned_start(paced):
    run = paced.loadtest(scenario="new-images", requests=120, rate=1e6, output_tokens=1)
    late_ms = 1000 * (paced.seen[-1][0] - paced.seen[0][0])
    assert run.figures["max_ttft_ms"] > 0.95 * late_ms > 100
    assert "ms late" in run.stdout


def test_failures_are_counted_by_cause(paced):
    paced.faults = [429, 429, 500, "error", "cut"]
    run = paced.loadtest(requests=7, concurrency=1, output_tokens=2)
    causes = {"HTTP 429": 2, "HTTP 500": 1, "error event": 1, "unfinished stream": 1}
    assert (run.returncode, run.figures["completed"], run.figures["failures"]) == (1, 2, causes)
    assert "the engine died" in run.stdout

    paced.faults = [503, None, 500]
    figures = paced.loadtest(requests=2, concurrency=1, retries=3).figures
    assert (figures["retried_refusals"], figures["failures"]) == (1, {"HTTP 500": 1})

    paced.first_token_s = 2
    assert paced.loadtest(requests=1, timeout=1).figures["failures"] == {"timeout": 1}


def test_limits_decide_goodput_and_the_exit_code(paced):
    paced.first_token_s, paced.slots = 0.5, asyncio.Semaphore(2)
    load = {"requests": 4, "output_tokens": 1, "goodput": "ttft:900"}  # two wait a whole second
    run = paced.loadtest(**load)
    assert (run.returncode, run.figures["attainment"]) == (1, 0.5)
    assert run.figures["request_goodput"] == run.figures["request_throughput"] / 2
    assert paced.loadtest(**load, attainment=0.5).returncode == 0


def test_a_sweep_closes_in_on_what_the_server_can_take(paced):
    paced.first_token_s, paced.slots = 0.05, asyncio.Semaphore(1)  # 20 requests a second
    run = paced.loadtest(
        sweep=True, sweep_steps=4, rate=12, requests=40, output_tokens=1, goodput="ttft:700"
    )

    steps = {step["request_rate"]: step["passed"] for step in run.figures["sweep"]}
    assert list(steps)[:2] == [12, 24]
    assert 12 <= run.figures["highest_rate"] < min(rate for rate in steps if not steps[rate]) <= 48
    assert run.figures["highest_rate"] == max(filter(steps.get, steps))
    assert len({str(body) for _, body in paced.seen}) == 160
    assert run.returncode == 0


def test_a_chat_sends_the_real_answers_back(paced):
    extra = '{"ignore_eos": null, "top_k": 1}'
    paced.loadtest(
        scenario="chat", requests=5, turns=3, concurrency=1, output_tokens=2, extra_body=extra
    )
    bodies = [body for _, body in paced.seen]
    assert [len(body["messages"]) for body in bodies] == [1, 3, 5, 1, 3]
    assert bodies[2]["messages"][:3] == bodies[1]["messages"]
    assert bodies[2]["messages"][3] == {"role": "assistant", "content": " 0 1"}
    assert {"ignore_eos", "top_k"} & bodies[0].keys() == {"top_k"}


def test_a_folders_own_images_are_sent_as_they_are(paced, tmp_path):
    files = {"a.PNG": file_of(noise((9, 9))), "sub/b.png": file_of(noise((9, 9), 1))}
    for name, content in (files | {"notes.txt": b"", "._a.png": b"from a Mac"}).items():
        (path := tmp_path / "photos" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    paced.loadtest(scenario="folder", folder=tmp_path / "photos", requests=4)
    sent = [body["messages"][0]["content"][0]["image_url"]["url"] for _, body in paced.seen]
    assert sorted(sent) == sorted(2 * list(map(data_url, files.values())))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"image_size": "large"}, "1280x720"),
        ({"goodput": "latency:5"}, "must be ttft"),
        ({"sweep": True}, "needs limits"),
        ({"extra_body": "[1]"}, "JSON object"),
        ({"scenario": "folder"}, "--folder"),
        ({"html": "no/such/report.html"}, "no folder"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(paced, options, complaint):
    run = paced.loadtest(**options)
    assert (run.returncode, paced.seen) == (2, [])
    assert complaint in run.stderr


def test_a_server_that_is_not_there(paced, unused_tcp_port):
    run = paced.loadtest(url=f"127.0.0.1:{unused_tcp_port}")
    assert run.returncode == 2
    assert "cannot list the models" in run.stderr
