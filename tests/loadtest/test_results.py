"""version-1.json is a file as the first release wrote it. It must never be changed."""

import json
import re
from pathlib import Path

import pytest

from tests.support.checkpoints import merged
from tests.support.processes import run_chiasm

VERSION_1 = Path(__file__).with_name("version-1.json")


def test_runs_are_compared_side_by_side(tmp_path):
    result = json.loads(VERSION_1.read_text())
    result |= {
        "model_id": "<script>alert(1)</script>",
        "output_throughput": 3 * result["output_throughput"],
    }
    (faster := tmp_path / "faster.json").write_text(json.dumps(result), encoding="utf-16")

    run = run_chiasm("loadtest", "compare", VERSION_1, faster, "--html", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for shown in (run.stdout, page):
        assert re.search(r"Output tokens/s.*\(3.00x\)", shown)
        assert re.search(r"Units from the cache.*\(1.00x\)", shown)
    assert page.count("<svg") == 8
    assert not re.search("<script|src=|href=|url\\(", page)


def report_of(tmp_path, result):
    (file := tmp_path / "result.json").write_text(json.dumps(result))
    run = run_chiasm("loadtest", "compare", file, "--html", tmp_path / "report.html")
    return run.stdout.splitlines(), (tmp_path / "report.html").read_text()


def test_a_released_files_report_opens_with_its_verdict_and_draws_its_limit(tmp_path):
    lines, page = report_of(tmp_path, json.loads(VERSION_1.read_text()))
    assert lines[0].startswith("Passed: 100.0% of requests met the limits (400 ms to first token)")
    assert lines[1].startswith(
        "Waiting was not recorded. The longest before the first token is pre"
    )
    assert page.index("Passed") < page.index("<table")
    assert page.count("limit: 400") == 2
    for words in ("320x240", "detail low", "80% repeated", "answers of 8 tokens", "2026-12-25"):
        assert words in page


@pytest.mark.parametrize(
    ("timing", "changes", "expected"),
    [
        (
            {"encode": 900, "encode-work": 200},
            {},
            "encode, where a request waits 700 ms beside 200",
        ),
        ({"encode": 900, "encode-work": 1800}, {}, "No stage has a queue. The longest before"),
        ({"encode": 900, "encode-work": 899, "prefill": 90, "prefill-work": 9}, {}, "add decoders"),
        (
            {"prefill": 9},
            {"passed": False, "plan": {"limits_ms": {"tpot": 5}}},
            "Bottleneck: decode",
        ),
        ({}, {}, "not known"),
    ],
)
def test_the_bottleneck_is_where_requests_wait(tmp_path, timing, changes, expected):
    result = merged(json.loads(VERSION_1.read_text()), changes)
    result["requests"] = [request | {"server_timing": timing} for request in result["requests"]]
    assert expected in report_of(tmp_path, result)[0][1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"format_version": 2}', "version 2"),
        ('{"format_version": 1}', "not a result"),
        ("", "not a result"),
    ],
)
def test_another_file_is_refused(tmp_path, content, complaint):
    (tmp_path / "other.json").write_text(content)
    run = run_chiasm("loadtest", "compare", tmp_path / "other.json")
    assert run.returncode == 2
    assert complaint in run.stderr
