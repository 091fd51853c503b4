"""`chiasm run-batch` and `chiasm ask`, over a scripted decoder."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import free_port
from chiasm.tools.batch.main import run_batch
from tests.support.clips import Video
from tests.support.documents import pdf
from tests.support.photos import noise, user
from tests.support.processes import CHIASM, Gateway, Process, run_chiasm, wait_until
from tests.support.replies import CHAT, HELLO
from tests.support.scripted import ScriptedDecoder, scripted_stack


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


@pytest.mark.slow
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


@pytest.mark.slow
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
    (tmp_path / "in.jsonl").write_text(json.dumps([json.loads(line("a"))], indent=2))
    assert "JSON array" in refusal()


def batch(stack, folder, *media_folders):
    run_batch(folder / "in.jsonl", folder / "out.jsonl", stack.url, "", 1, media_folders)


def test_an_answer_is_kept_only_while_its_file_and_its_model_are_the_same(stack, tmp_path, tiny):
    noise((56, 56)).save(tmp_path / "a.png")
    (tmp_path / "in.jsonl").write_text(line("a", picture("a.png")))
    batch(stack, tmp_path)
    batch(stack, tmp_path)
    assert len(stack.decoder.starts) == 1
    with (
        ScriptedDecoder(tiny("aria")) as decoder,
        Gateway(
            tiny("aria"), decoder_peers=decoder.address, served_model_name=stack.model
        ) as other,
    ):
        other.wait_for_decoders()
        with pytest.raises(StartupError, match="other weights"):
            batch(other, tmp_path)
    noise((56, 56), 1).save(tmp_path / "a.png")
    with pytest.raises(StartupError, match=r"file a\.png has changed"):
        batch(stack, tmp_path)


def test_output_of_the_first_format_resumes_with_its_answers(stack, tmp_path):
    """Release 844b27f wrote this answer, for a model that had another name."""
    old = Path(__file__).with_name("batch-version-1.jsonl").read_text()
    (tmp_path / "in.jsonl").write_text("\n".join(map(line, "ab")))
    (tmp_path / "out.jsonl").write_text(old)
    with pytest.raises(StartupError, match="model was tiny"):
        batch(stack, tmp_path)
    (tmp_path / "out.jsonl").write_text(old := old.replace('"tiny"', json.dumps(stack.model)))
    batch(stack, tmp_path)
    assert (tmp_path / "out.jsonl").read_text().startswith(old)
    assert (len(results(tmp_path)), len(stack.decoder.starts)) == (2, 1)


def test_a_line_reads_only_below_the_folders_that_the_user_names(stack, tmp_path):
    noise((56, 56)).save(outside := tmp_path / "private.png")
    (folder := tmp_path / "batch").mkdir()
    (folder / "link.png").symlink_to(outside)
    places = [outside, outside.as_uri(), "../private.png", "link.png"]
    (folder / "in.jsonl").write_text("\n".join(line(str(p), picture(p)) for p in places))
    with pytest.raises(StartupError, match="4 failed"):
        batch(stack, folder)
    assert all("outside the input's folder" in r["error"]["message"] for r in results(folder))
    batch(stack, folder, tmp_path)
    assert len(stack.decoder.starts) == 4


def test_a_full_disk_gets_one_line(stack, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(line, "abcdef")))
    limited = ["--fsize=1500", CHIASM, *arguments(stack, tmp_path), "--concurrency", 1]
    run = run_chiasm(*limited, program="prlimit")
    assert ["cannot write" in text for text in run.stderr.splitlines()] == [True]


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
