"""The command, as a process. No test here depends on the machine's speed; see test_timing.py."""

import pytest

from tests.support.photos import data_url, file_of, noise


def test_the_figures_include_the_servers_delays_and_usage(paced):
    paced.first_token_s, paced.gap_s = 0.1, 0.05
    figures = paced.loadtest(requests=9, concurrency=3, output_tokens=5).figures
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (63, 45)
    assert figures["max_concurrency"] == 3
    assert figures["median_ttft_ms"] > 99
    assert figures["median_e2el_ms"] > 299


@pytest.mark.slow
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


def test_limits_decide_the_exit_code(paced):
    paced.first_token_s, load = 0.05, {"requests": 4, "output_tokens": 1}
    run = paced.loadtest(**load, goodput="ttft:10")
    assert (run.returncode, run.figures["attainment"]) == (1, 0)

    paced.faults = [500, 500]
    run = paced.loadtest(**load, goodput="ttft:600000", attainment=0.5)
    assert (run.returncode, run.figures["attainment"]) == (0, 0.5)


def test_a_sweep_that_never_misses_says_so(paced):
    run = paced.loadtest(
        sweep=True, sweep_steps=3, rate=50, requests=4, output_tokens=1, goodput="ttft:600000"
    )
    assert [step["request_rate"] for step in run.figures["sweep"]] == [50, 100, 200]
    assert (run.returncode, run.figures["highest_rate"]) == (0, 200)
    assert "No step missed the limits" in run.stdout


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
