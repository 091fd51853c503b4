"""version-1.json is a file as the first release wrote it. It must never be changed."""

import json
import re
from pathlib import Path

import pytest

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
    assert page.count("<svg") == 7
    assert not re.search("<script|src=|href=|url\\(", page)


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
