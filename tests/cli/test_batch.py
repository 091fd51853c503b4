"""`chiasm run-batch` and `chiasm ask`, over a scripted decoder."""

import json
import subprocess
import sys

import pytest

from chiasm.machine import free_port
from tests.support.clips import Video
from tests.support.documents import pdf
from tests.support.photos import noise, user
from tests.support.processes import CHIASM, Process, run_chiasm, wait_until
from tests.support.replies import CHAT, HELLO
from tests.support.scripted import scripted_stack


@pytest.fixture(scope="module")
def running(tiny):
    """It takes two requests at a time, and refuses the others."""
    with scripted_stack(tiny("smolvlm"), gateway={"max_requests": 2}) as stack:
        yield stack


@pytest.fixture
def stack(running):
    running.decoder.says("ok")
    return running


def line(name, *parts, **body):
    body = {"messages": [user(*parts, detail="low")] if parts else HELLO} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": CHAT, "body": body})


def picture(path):
    return {"type": "image_url", "image_url": {"url": str(path), "detail": "low"}}


def arguments(stack, folder):
    return [
        "run-batch",
        "-i",
        f"{folder}/in.jsonl",
        "-o",
        f"{folder}/out.jsonl",
        "--url",
        stack.url,
    ]


def results(folder):
    return [json.loads(text) for text in (folder / "out.jsonl").read_bytes().splitlines()]


def test_refusals_are_waited_out_and_each_bad_line_has_its_own_error(stack, tmp_path):
    noise((56, 56)).save(tmp_path / "é 1.png")
    places = ["é 1.png", tmp_path / "é 1.png", (tmp_path / "é 1.png").as_uri()]
    good = [line(f"good {n}", picture(places[n % 3]), f"Photo {n}?") for n in range(12)]
    bad = ["{cut", "[]", line("good 0"), line("gone", picture("gone.png")), line("hot", n=0)]
    text = "\r\n".join([*good, "", *bad])
    (tmp_path / "in.jsonl").write_text(text, encoding="utf-8-sig")
    with stack.growth("chiasm_budget_refusals_total") as refused:
        run = run_chiasm(*arguments(stack, tmp_path))
        assert refused() > 0
    assert (run.returncode, "12 of 17 lines" in run.stderr) == (1, True), run.stderr
    replies = {r["custom_id"]: r["response"] for r in results(tmp_path) if r["response"]}
    assert replies.pop("hot")["body"]["error"]["param"] == "n"
    assert [r["body"]["choices"][0]["message"]["content"] for r in replies.values()] == ["ok"] * 12
    errors = sorted(result["error"]["message"] for result in results(tmp_path) if result["error"])
    words = ["14: it is not", "15: it must", "16: line 1 has the same", "17: cannot read gone.png"]
    assert all(word in error for word, error in zip(words, errors, strict=True)), errors

    noise((56, 56)).save(tmp_path / "gone.png")
    (tmp_path / "in.jsonl").write_text("\n".join([bad[3], *good]))
    stack.decoder.says("ok")
    assert run_chiasm(*arguments(stack, tmp_path)).returncode == 0
    assert (len(results(tmp_path)), len(stack.decoder.starts)) == (13, 1)


def test_a_line_that_a_kill_has_torn_is_answered_again(stack, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(line, "abc")))
    run_chiasm(*arguments(stack, tmp_path), check=True)
    (tmp_path / "out.jsonl").write_bytes((tmp_path / "out.jsonl").read_bytes()[:-20])
    run_chiasm(*arguments(stack, tmp_path), check=True)
    assert sorted(result["custom_id"] for result in results(tmp_path)) == [*"abc"]
    assert len(stack.decoder.starts) == 4


def test_an_output_that_is_not_this_runs_is_left_alone(stack, tmp_path):
    def refusal(*more):
        before = (tmp_path / "out.jsonl").read_bytes()
        run = run_chiasm(*arguments(stack, tmp_path), *more)
        assert (run.returncode, (tmp_path / "out.jsonl").read_bytes()) == (1, before)
        return run.stderr

    (tmp_path / "in.jsonl").write_text(line("a"))
    (tmp_path / "out.jsonl").write_text("my notes")
    assert "something other" in refusal()
    (tmp_path / "out.jsonl").write_text("")
    assert "cannot reach" in refusal("--url", f"http://127.0.0.1:{free_port()}")
    stack.decoder.says("ok", delay_s=4)
    with Process([CHIASM, *arguments(stack, tmp_path)]) as first:
        wait_until(lambda: stack.decoder.starts)
        with first.frozen():
            assert "another run" in refusal()
    stack.decoder.says("ok")
    run_chiasm(*arguments(stack, tmp_path), check=True)
    (tmp_path / "in.jsonl").write_text(line("a", "Another question"))
    assert "whose line has changed" in refusal()
    (tmp_path / "in.jsonl").write_text(line("a"), encoding="utf-16")
    assert "not UTF-8" in refusal()


@pytest.mark.slow
def test_memory_is_flat_in_the_number_of_lines(stack, tmp_path):
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peaks_kib = []
    for count in (100, 100_000):
        lines = (json.dumps({"custom_id": f"{n:0200}", "body": None}) for n in range(count))
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        command = [sys.executable, "-c", script, CHIASM, *arguments(stack, tmp_path)]
        peaks_kib.append(int(subprocess.check_output(command)))
        assert len(results(tmp_path)) == count
    assert peaks_kib[1] - peaks_kib[0] < 10_000  # the names alone are 20 MB


def test_ask_takes_folders_pdfs_and_clips(stack, tmp_path):
    photos = [noise((56, 56), seed) for seed in range(2)]
    (folder := tmp_path / "scans").mkdir()
    photos[0].save(folder / "page 2.PNG")
    photos[1].save(folder / "page 10.png")
    (folder / "notes.txt").write_text("Not a picture")
    (tmp_path / "a.pdf").write_bytes(pdf("One", "Two", "Three"))
    (tmp_path / "a.mp4").write_bytes(Video.noise((64, 64), 4, 1).file)
    files = [folder, tmp_path / "a.pdf", tmp_path / "a.mp4"]
    run = run_chiasm("ask", "What?", *files, "--url", stack.url, "--detail", "low")
    assert (run.stdout, "notes.txt" in run.stderr) == ("ok\n", True), run.stderr
    stack.chat(user(*photos, detail="low"))
    asked, direct = ([span.unit_key for span in start.spans] for start in stack.decoder.starts)
    assert (len(asked), asked[:2]) == (2 + 3 + 4, direct)
