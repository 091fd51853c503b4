"""What is stored outlasts crashes, outages, restores and releases."""

import asyncio
import json
import re
import stat
import time
from pathlib import Path

import openai
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from chiasm.runtime.errors import StorageUnavailable
from chiasm.runtime.settings import StorageSettings
from chiasm.storage import schema
from chiasm.storage.files import File
from chiasm.storage.objects import PART_BYTES
from chiasm.storage.rows import Account
from chiasm.storage.storage import Storage
from tests.support.batches import line, once, results, submit
from tests.support.processes import wait_until
from tests.support.replies import HELLO, error_of
from tests.support.stores import LocalPlace, stored_parts

VERSION_1 = Path(__file__).with_name("version-1.json")
ACCOUNT = Account("ours", 2**30)


@pytest.fixture
async def opened(new_place, monkeypatch):
    """Storage in this process, and its place."""
    place = new_place()
    for name, value in place.variables.items():
        monkeypatch.setenv(name, value)
    storage = Storage(StorageSettings(**place.options))
    await storage.open()
    yield storage, place
    await storage._database.close()


async def create(storage, content, expires_at=None):
    async def pieces():
        yield content

    return await storage.files.create(
        ACCOUNT, File("ours", "a", "vision", "a/b", expires_at), pieces()
    )


async def test_the_migrations_give_the_schema(opened):
    async with opened[0]._database.transaction() as connection:
        differences = await connection.run_sync(
            lambda own: compare_metadata(MigrationContext.configure(own), schema.metadata)
        )
    assert differences == []


async def test_expiry_and_the_sweep_remove_only_what_they_should(opened):
    storage, place = opened
    kept, _ = await create(storage, b"kept"), await create(storage, b"old", int(time.time()))
    place.objects.put("another-databases/key.0", b"theirs")
    written = asyncio.Event()

    async def endless():
        yield bytes(PART_BYTES)
        written.set()
        await asyncio.Future()

    upload = asyncio.create_task(storage.objects.write(endless()))
    await written.wait()
    upload.cancel()
    await storage.expire()
    await storage.sweep(time.time() - 60)
    assert sorted(stored_parts(place).values()) == [4, 6, PART_BYTES]
    await storage.sweep(time.time() + 60)
    assert sorted(stored_parts(place).values()) == [4, 6]
    assert await storage.objects.read_bytes(kept.content) == b"kept"


async def test_a_part_that_was_cut_short_is_not_passed_on(opened):
    storage, place = opened
    file = await create(storage, b"whole")
    place.objects.put(*stored_parts(place), b"who")
    with pytest.raises(StorageUnavailable):
        await storage.objects.read_bytes(file.content)


@pytest.mark.slow
def test_gateways_that_start_together_migrate_once_and_a_kill_loses_nothing(start, new_place):
    place = new_place()
    gateways = [start(place) for _ in range(3)]
    file = gateways[0].wait_ready().upload(b"acknowledged")
    gateways[0].kill()
    for other in gateways[1:]:
        assert other.wait_ready().client.files.content(file.id).content == b"acknowledged"
    wait_until(lambda: sum(g.log.count("migrating the database") for g in gateways) == 1)
    assert place.sql("SELECT count(*) FROM store") == "1"

    place.sql("UPDATE alembic_version SET version_num = '99'")
    newer = start(place)
    assert newer.process.wait(60) == 1
    assert "schema version 99, from a newer release" in newer.log


@pytest.mark.slow
def test_an_outage_is_a_503_that_loses_nothing_and_spares_chat(start, new_place):
    gateway = start(place := new_place()).wait_ready()
    file, form = (
        gateway.upload(b"before"),
        {"files": {"file": ("a", b"a")}, "data": {"purpose": "batch"}},
    )
    for part in ["objects", "database"] if "database_url" in place.options else ["objects"]:
        with place.without(part):
            for reply in (
                gateway.http.post("/v1/files", **form),
                gateway.http.get(f"/v1/files/{file.id}/content"),
            ):
                assert error_of(reply, 503)["code"] == "storage_unavailable"
                assert reply.headers["retry-after"]
            assert gateway.chat(*HELLO).choices[0].message.content == "ok"
            assert gateway.http.get("/ready").is_success
            assert start(place).wait_ready().chat(*HELLO)
        content = wait_until(
            lambda: (
                (r := gateway.http.get(f"/v1/files/{file.id}/content")).is_success and r.content
            ),
            60,
        )
        assert content == b"before"
    assert [found.id for found in gateway.client.files.list()] == [file.id]


@pytest.mark.slow
def test_a_full_disk_is_a_503_that_a_deletion_mends(start, tmp_path):
    place = LocalPlace(tmp_path)
    place.folder.mkdir()
    mount = f'mount -t tmpfs -o size=1m none {place.folder} && exec "$@"'
    gateway = start(
        place, prefix=["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    )
    first = gateway.wait_ready().upload(b"a" * 600_000)
    with pytest.raises(openai.InternalServerError, match="down or full"):
        gateway.upload(b"b" * 600_000)
    assert gateway.client.files.content(first.id).content == b"a" * 600_000
    gateway.client.files.delete(first.id)
    assert gateway.upload(b"b" * 600_000).bytes == 600_000


def test_the_folder_is_private(gateway):
    gateway.upload(b"a")
    for folder in filter(None, [gateway.place.options.get("data_dir")]):
        assert {stat.S_IMODE(p.stat().st_mode) & 0o077 for p in (folder, *folder.iterdir())} == {0}
    wait_until(lambda: "responses for 30 days are kept in" in gateway.log)


def back_up(place):
    """As the manual says: the database first, and then the objects."""
    rows = place.dump()
    return rows, {
        path: bytes(place.objects.get(path).bytes()).decode() for path in stored_parts(place)
    }


def restore(place, rows, objects):
    for path, text in objects.items():
        place.objects.put(path, text.encode())
    place.sql(rows)


def filled(start, place):
    """A file, a finished batch, and a batch that is half done."""
    gateway = start(place).wait_ready()
    gateway.upload("naïve\n".encode(), "notes.txt")
    once(gateway, submit(gateway, [line("a"), line("b", n=0)]))
    gateway.kill()
    gateway = start(place, batch_concurrency=16).wait_ready()
    gateway.decoder.says("ok", delay_s=1)
    once(gateway, submit(gateway, map(line, range(34))), lambda b: b.request_counts.completed)
    gateway.kill()
    gateway.decoder.says("ok")
    return place


def assert_whole(start, place):
    # So that time has not passed for it, however long ago it was written.
    place.sql("UPDATE files SET expires_at = NULL; UPDATE chunks SET leased_until = 0")
    place.sql(f"UPDATE batches SET expires_at = {int(time.time()) + 3600}")
    gateway = start(place).wait_ready()
    (notes,) = gateway.client.files.list(purpose="user_data")
    assert (notes.filename, gateway.client.files.content(notes.id).text) == ("notes.txt", "naïve\n")
    unfinished, finished = gateway.client.batches.list()
    assert list(map(list, results(gateway, finished))) == [["a"], ["b"]]
    good, _ = results(gateway, once(gateway, unfinished))
    assert (len(good), len(gateway.decoder.starts)) == (34, 2)


@pytest.mark.slow
def test_a_backup_restores(start, new_place):
    rows, objects = back_up(filled(start, new_place()))
    restore(place := new_place(), rows, objects)
    assert_whole(start, place)


def test_what_version_1_stored_opens(start, new_place):
    """Never write the fixture anew. A later schema adds one of its own."""
    place = new_place()
    kind = "sqlite" if "data_dir" in place.options else "postgresql"
    saved = json.loads(VERSION_1.read_text())[kind]
    restore(place, "\n".join(saved["rows"]), saved["objects"])
    assert_whole(start, place)


def test_without_storage_the_routes_say_how_to_get_it(running_stack):
    part = {"type": "file", "file": {"file_id": "file-1"}}
    for reply, status in (
        (running_stack.http.get("/v1/files"), 404),
        (running_stack.http.post("/v1/batches", json={}), 404),
        (
            running_stack.http.post(
                "/tokenize", json={"messages": [{"role": "user", "content": [part]}]}
            ),
            400,
        ),
    ):
        assert "--data-dir" in error_of(reply, status)["message"]


def test_what_version_2_stored_opens(start, new_place):
    place = new_place()
    kind = "sqlite" if "data_dir" in place.options else "postgresql"
    saved = json.loads(VERSION_1.with_name("version-2.json").read_text())[kind]
    restore(place, "\n".join(saved["rows"]), saved["objects"])
    place.sql(f"UPDATE responses SET expires_at = {int(time.time()) + 3600}")
    gateway, last = start(place).wait_ready(), saved["last_response"]
    assert gateway.client.responses.retrieve(last).instructions == "Be brief. " * 210
    gateway.client.responses.create(model="chat", input="Third.", previous_response_id=last)
    assert re.search(r"First.*naïve.*ok.*Second.*ok.*Third", gateway.decoder.prompt, re.S)
