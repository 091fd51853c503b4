"""Stored responses, by the official client and the agent libraries, over a scripted decoder."""

import json
import time

import openai
import pytest

from tests.support.agents import LIBRARIES
from tests.support.documents import pdf
from tests.support.photos import data_url, file_of, image_part, noise
from tests.support.processes import run_chiasm, wait_until
from tests.support.replies import error_of, qwen_call
from tests.support.stores import stored_parts

RESPONSES = "/v1/responses"
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}


def screenshot(seed):
    return {"type": "input_image", "image_url": data_url(file_of(noise((90, 60), seed)))}


def said(*parts):
    parts = [{"type": "input_text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": parts}


def create(gateway, items, after=None, client=None, **more):
    more |= {"previous_response_id": after.id} if after else {}
    return (client or gateway.client).responses.create(model="chat", input=items, **more)


def latest_prompt(gateway):
    start = gateway.decoder.starts[-1]
    return list(start.token_ids), [span.unit_key for span in start.spans], start.affinity


def used_bytes(gateway):
    return int(gateway.place.sql("SELECT coalesce(sum(used_bytes), 0) FROM tenants"))


def test_a_chained_turn_gives_the_prompt_of_the_whole_conversation(gateway):
    report = {
        "type": "input_file",
        "filename": "a.pdf",
        "file_data": data_url(pdf("A", size=(99, 99))),
    }
    opening = [said("Go.\0", screenshot(1), report, image_part(noise((64, 64), 2), "low"))]
    gateway.decoder.says("Looking." + qwen_call("look", {"at": "é"}))
    first = create(gateway, opening, tools=[LOOK], instructions="Old orders.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id}
    result["output"] = [screenshot(3)]
    gateway.decoder.says("Done.")
    second = create(gateway, [result], first, tools=[LOOK])
    create(gateway, "Thanks.", second, tools=[LOOK], instructions="New orders.")
    chained = latest_prompt(gateway)
    assert len(chained[1]) == 4

    options = {"tools": [LOOK], "instructions": "New orders.", "store": False}
    whole = [*opening, *first.output, result, *second.output, said("Thanks.")]
    create(gateway, whole, **options)
    assert latest_prompt(gateway) == chained
    listed = gateway.client.responses.input_items.list(second.id, order="asc", limit=2)
    references = [{"type": "item_reference", "id": item.id} for item in (*listed, *second.output)]
    create(gateway, [*references, said("Thanks.")], **options)
    assert latest_prompt(gateway) == chained


def test_a_response_is_retrieved_as_it_was_streamed_and_only_by_its_tenant(gateway):
    options = {"instructions": "Long orders. " * 300, "metadata": {"a": "b"}, "stream": True}
    *_, last = create(gateway, [said("Hello", screenshot(4))], **options)
    responses, theirs = gateway.client.responses, gateway.client_of("theirs")
    assert last.response.store is True
    assert responses.retrieve(last.response.id) == last.response
    (item,) = responses.input_items.list(last.response.id)
    held = item.content[1].file_id
    assert gateway.client.files.content(held).content == file_of(noise((90, 60), 4))
    assert held not in [file.id for file in gateway.client.files.list()]
    with pytest.raises(openai.ConflictError):
        gateway.client.files.delete(held)
    for call in (
        theirs.responses.retrieve,
        theirs.responses.delete,
        theirs.responses.input_items.list,
    ):
        with pytest.raises(openai.NotFoundError):
            call(last.response.id)
    with pytest.raises(openai.BadRequestError, match="no stored response"):
        create(gateway, "More.", last.response, theirs)
    with pytest.raises(openai.BadRequestError, match="no stored item"):
        create(gateway, [{"id": item.id}], client=theirs)


def test_storage_grows_with_what_is_new_and_deletion_frees_it_all(gateway):
    before, used, chain = stored_parts(gateway.place), used_bytes(gateway), [None]
    orders = "Other long orders. " * 200
    for seed in (5, 6, 5, 6):
        chain.append(create(gateway, [said(screenshot(seed))], chain[-1], instructions=orders))
    new = stored_parts(gateway.place).items() - before.items()
    assert len(new) == 3  # two images and the instructions
    assert used_bytes(gateway) - used < sum(size for _, size in new) + 4 * 5000
    (item, *_) = gateway.client.responses.input_items.list(chain[1].id)
    copy = create(gateway, [{"id": item.id}])
    for response in chain[1:]:
        gateway.client.responses.delete(response.id)
    assert len(stored_parts(gateway.place)) == len(before) + 1
    create(gateway, "Again.", copy, store=False)
    gateway.client.responses.delete(copy.id)
    assert (stored_parts(gateway.place), used_bytes(gateway)) == (before, used)


def test_store_false_writes_nothing_and_a_full_quota_still_answers(gateway):
    before = stored_parts(gateway.place), used_bytes(gateway)
    large = {"type": "input_image", "image_url": data_url(file_of(noise((200, 200))))}
    small = gateway.client_of("small")
    for response in (
        create(gateway, [said(screenshot(7))], store=False),
        create(gateway, [said(large)], client=small),
        create(gateway, "A", client=small, metadata={"long": "a" * 30_000}),
    ):
        assert (response.output_text, response.store) == ("ok", False)
    assert (stored_parts(gateway.place), used_bytes(gateway)) == before


@pytest.mark.slow
def test_a_chain_outlives_its_gateway_and_its_ancestors_expiry(start, new_place):
    gateway = start(place := new_place()).wait_ready()
    first = create(gateway, [said("First.", screenshot(8))])
    second, alone = create(gateway, "Second.", first), create(gateway, [said(screenshot(9))])
    gateway.kill()
    past = int(time.time()) - 3601
    place.sql(f"UPDATE responses SET expires_at = {past} WHERE id IN ('{first.id}', '{alone.id}')")
    gateway = start(place).wait_ready()
    wait_until(lambda: len(stored_parts(place)) == 1)
    gateway.stack.redis.client.flushall()
    create(gateway, "Third.", second)
    assert "First." in gateway.decoder.prompt
    assert len(gateway.decoder.starts[-1].spans) == 1
    assert gateway.http.get(f"{RESPONSES}/{first.id}").status_code == 404


@pytest.mark.slow
def test_while_storage_is_down_answers_come_unstored(start, new_place):
    gateway = start(place := new_place()).wait_ready()
    first = create(gateway, "First.")
    with place.without("database" if "database_url" in place.options else "objects"):
        response = create(gateway, [said(screenshot(10))])
        assert (response.output_text, response.store) == ("ok", False)
        if "database_url" in place.options:
            body = {"input": "A", "previous_response_id": first.id}
            assert error_of(gateway.http.post(RESPONSES, json=body), 503)
    wait_until(lambda: create(gateway, "Again.").store, 60)
    assert create(gateway, "Second.", first).store


@pytest.mark.slow
@pytest.mark.parametrize("loop", LIBRARIES)
async def test_a_tool_loop_on_stored_responses(gateway, loop):
    gateway.decoder.says(qwen_call("get_weather", {"city": "Oslo"}), "Wet.")
    chained = "SELECT count(*) FROM responses WHERE parent_id IS NOT NULL"
    before = int(gateway.place.sql(chained))
    assert await loop(gateway, stored=True) == (["Oslo"], "Wet.")
    assert int(gateway.place.sql(chained)) == before + 1
    assert "weather in Oslo" in gateway.decoder.prompt
    assert "It rains." in gateway.decoder.prompt


@pytest.mark.slow
@pytest.mark.parametrize("stored", [[], ["--stored"]])
def test_the_load_test_keeps_screenshots_until_the_server_drops_them(gateway, tmp_path, stored):
    load = [
        "--scenario",
        "screenshots",
        "--image-size",
        "1024x1024",
        "--turns",
        10,
        "--requests",
        10,
    ]
    load += ["--url", gateway.url, "--api-key", "none", "--output", tmp_path / "a.json"]
    done = run_chiasm("loadtest", *load, "--truncate", *stored)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [len(start.spans) for start in gateway.decoder.starts] == [*range(1, 8), 3, 4, 5]
    assert json.loads((tmp_path / "a.json").read_text())["completed"] == 10
