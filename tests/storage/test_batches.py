"""/v1/batches, by the official client, over a scripted decoder."""

import asyncio
import json
import signal
import sqlite3
from contextlib import closing

import openai
import pytest

from chiasm.runtime.errors import Overloaded
from tests.support.batches import line, once, results, submit
from tests.support.processes import wait_until
from tests.support.replies import CHAT
from tests.support.stores import stored_parts


def test_every_line_is_answered_and_only_the_files_stay(gateway):
    before = stored_parts(gateway.place)
    lines = [*map(line, range(70)), "", line("bad", temperature=9), line("\u2028\0\ud800")]
    file = "\r\n".join(lines).encode("utf-8-sig")
    batch = submit(gateway, file, metadata={"job": "night"})
    assert (batch.status, batch.metadata) == ("validating", {"job": "night"})
    batch = once(gateway, batch)
    assert batch.status == "completed"
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    good, bad = results(gateway, batch)
    assert good["7"]["response"]["body"]["choices"][0]["message"]["content"] == "ok"
    assert bad.keys() == {"bad"}
    assert bad["bad"]["response"]["body"]["error"]["param"] == "temperature"
    assert len(gateway.decoder.starts) == 71
    assert next(iter(gateway.client.batches.list(limit=1))).id == batch.id
    with pytest.raises(openai.NotFoundError):
        gateway.client_of("theirs").batches.retrieve(batch.id)
    with pytest.raises(openai.ConflictError):
        gateway.client.batches.cancel(batch.id)
    for file_id in (batch.input_file_id, batch.output_file_id, batch.error_file_id):
        gateway.client.files.delete(file_id)
    wait_until(lambda: stored_parts(gateway.place) == before)


def test_a_batch_of_responses(gateway):
    lines = [json.dumps({"custom_id": "a", "url": "/v1/responses", "body": {"input": "Hello"}})]
    good, _ = results(gateway, once(gateway, submit(gateway, lines, "/v1/responses")))
    assert good["a"]["response"]["body"]["output"][0]["content"][0]["text"] == "ok"


def test_a_file_with_mistakes_fails_whole_and_names_each(gateway):
    other = line(4).replace(CHAT, "/v1/completions")
    lines = [line(1), "{", line(1), other, line(5, model="x"), line(6, model="chat", stream=True)]
    files = [lines, b"", "\n".join(lines).encode("utf-16"), b"[{}]"]
    batches = [once(gateway, batch) for batch in [submit(gateway, file) for file in files]]
    assert {batch.status for batch in batches} == {"failed"}
    assert [(error.line, error.code) for error in batches[0].errors.data] == [
        (2, "invalid_line"),
        (3, "duplicate_custom_id"),
        (4, "mismatched_endpoint"),
        (5, "model_not_found"),
        (6, "invalid_line"),
    ]
    for batch, cause in zip(batches[1:], ("no requests", "not UTF-8", "JSON array"), strict=True):
        assert cause in batch.errors.data[0].message
    assert not gateway.decoder.starts


@pytest.mark.parametrize("status", ["cancelled", "expired"])
def test_a_batch_that_is_stopped_keeps_its_finished_lines(gateway, status):
    """A line with one token to write ends at once, and any other hangs."""
    handle = gateway.decoder._say

    async def say(stream, start, *more):
        await (handle(stream, start, *more) if start.sampling.max_tokens == 1 else asyncio.Future())

    gateway.decoder._say = say
    try:
        batch = submit(gateway, [line(n, max_tokens=1 + (n > 4)) for n in range(300)])
        wait_until(lambda: len(gateway.decoder.starts) == 5 + 64)
        if status == "cancelled":
            assert gateway.client.batches.cancel(batch.id).status == "cancelling"
        else:
            gateway.place.sql(
                f"UPDATE batches SET expires_at = expires_at - 86401 WHERE id = '{batch.id}'"
            )
        batch = once(gateway, batch)
    finally:
        del gateway.decoder._say
    good, bad = results(gateway, batch)
    assert (batch.status, sorted(good)) == (status, list("01234"))
    assert {(r["response"], r["error"]["code"]) for r in bad.values()} == {
        (None, f"batch_{status}")
    }
    wait_until(lambda: not gateway.decoder.num_active)


def test_refusals_are_waited_out_and_the_services_know_a_batchs_work(gateway):
    gateway.decoder.says("", then=Overloaded("Full."))
    batch = submit(gateway, [line(1)])
    wait_until(lambda: len(gateway.decoder.starts) > 2)
    gateway.decoder.says("ok")
    assert once(gateway, batch).request_counts.completed == 1
    assert gateway.decoder.tenant.is_batch
    gateway.chat({"role": "user", "content": "Hello"})
    assert not gateway.decoder.tenant.is_batch


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_another_gateway_takes_over_and_each_line_stands_once(start, new_place, fault):
    """A frozen one comes back with results for lines that the other has answered meanwhile."""
    place = new_place()
    first = start(place).wait_ready()
    first.decoder.says("ok", delay_s=0.5)
    batch = submit(first, map(line, range(400)))
    once(first, batch, lambda batch: batch.request_counts.completed)
    if fault == "killed":
        first.kill()
        batch = once(second := start(place).wait_ready(), batch)
    else:
        if "data_dir" in place.options:
            freeze_outside_a_transaction(first)
        with first.frozen():
            second = start(place).wait_ready()
            once(second, batch, lambda batch: batch.request_counts.completed == 400, 90)
        batch = once(first, batch)
    good, bad = results(second, batch)
    assert (batch.status, len(good), bad) == ("completed", 400, {})
    assert len(first.decoder.starts) > 400


def freeze_outside_a_transaction(gateway):
    """With SQLite, a process that is frozen inside one would hold every other up."""
    with closing(sqlite3.connect(gateway.place.folder / "chiasm.sqlite", timeout=30)) as database:
        database.execute("BEGIN EXCLUSIVE")
        gateway.signal_all(signal.SIGSTOP)
