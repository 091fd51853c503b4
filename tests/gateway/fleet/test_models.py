"""Several models behind one real gateway, over scripted decoders that each say their own name."""

import asyncio
import json
import re
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.fleet import FleetGateway, entry
from tests.support.photos import noise, user
from tests.support.processes import flags, run_chiasm, wait_until
from tests.support.replies import CHAT, HELLO, error_of
from tests.support.scripted import ScriptedDecoder

TENANTS = [
    {"name": "all", "keys": ["none"]},
    {"name": "scans", "keys": ["scans"], "models": ["ocr"]},
    {"name": "nothing", "keys": ["nothing"], "models": []},
]
MAX_REQUESTS = 8


@pytest.fixture(scope="module")
def running_fleet(scripted, tiny, tmp_path_factory):
    folder, (smol, k25) = tmp_path_factory.mktemp("fleet"), map(scripted, ["smolvlm", "kimi-k2.5"])
    (folder / "tenants.json").write_text(json.dumps({"tenants": TENANTS}))
    with ExitStack() as running:
        chat = running.enter_context(ScriptedDecoder(k25.model, adapters=["legal"]))
        ocr = running.enter_context(ScriptedDecoder(smol.model))
        models = [
            entry(chat, "chat", preprocessor_peers=k25.preprocessor.address),
            entry(ocr, "ocr", preprocessor_peers=smol.preprocessor.address, max_images=1),
            entry(ScriptedDecoder(smol.model), "starting", model_from_peers=True),
            entry(ocr, "broken", chat_template="{% if"),
        ]
        options = {"tenants": folder / "tenants.json", "max_requests": MAX_REQUESTS}
        gateway = running.enter_context(FleetGateway(folder, models, **options))
        gateway.http.headers["x-api-key"] = "none"
        gateway.decoders = {"chat": chat, "ocr": ocr}
        yield gateway.wait_for("chat", "ocr").wait_ready()


@pytest.fixture
def fleet(running_fleet):
    running_fleet.decoders["chat"].says("</think>chat")
    running_fleet.decoders["ocr"].says("ocr")
    return running_fleet


def post(fleet, model, key="none", **fields):
    body = {"model": model, "messages": HELLO} | fields
    return fleet.http.post(CHAT, json=body, headers={"x-api-key": key})


def test_each_name_has_its_own_pools_and_settings(fleet):
    two = user(noise((64, 64), 1), noise((64, 64), 2), detail="low")
    for name, answer in (("chat", "chat"), ("legal", "chat"), ("ocr", "ocr")):
        reply = fleet.chat(user(noise((64, 64), 1), detail="low"), model=name)
        assert (reply.model, reply.choices[0].message.content) == (name, answer)
    assert [start.adapter for start in fleet.decoders["chat"].starts] == ["", "legal"]
    assert post(fleet, "chat", messages=[two]).status_code == 200
    assert error_of(post(fleet, "ocr", messages=[two]))["code"] == "too_many_images"
    assert post(fleet, None).json()["model"] == "chat"
    assert error_of(post(fleet, ["chat"]))["param"] == "model"


def test_an_unknown_name_is_a_404_and_one_that_is_down_a_503(fleet):
    assert error_of(post(fleet, "other"), 404)["code"] == "model_not_found"
    assert "No decoder" in error_of(post(fleet, "starting"), 503)["message"]
    assert "cannot load" in error_of(post(fleet, "broken"), 503)["message"]
    assert "cannot serve broken" in fleet.log
    assert fleet.http.get("/ready").status_code == 200
    assert fleet.http.get("/ready?models=all").status_code == 503


@pytest.mark.parametrize("headers", [{}, {"anthropic-version": "2023-06-01"}])
def test_the_list_says_what_each_takes(fleet, headers):
    cards = fleet.http.get("/v1/models", headers=headers).json()["data"]
    seeing = ["text", "image", "video"]
    assert [(card["id"], card["ready"], card["input_modalities"]) for card in cards] == [
        ("chat", True, seeing),
        ("ocr", True, seeing),
        ("starting", False, None),
        ("broken", False, None),
        ("legal", True, seeing),
    ]
    assert ("display_name" in cards[0]) == bool(headers)


def test_a_tenant_sees_only_its_own_models(fleet):
    def get(path, key="scans"):
        return fleet.http.get(path, headers={"x-api-key": key})

    assert [card["id"] for card in get("/v1/models").json()["data"]] == ["ocr"]
    assert post(fleet, None, "scans").json()["model"] == "ocr"
    for name in ("chat", "legal", "starting", "other"):
        told = f"The model '{name}' does not exist. This server has ocr."
        assert error_of(post(fleet, name, "scans"), 404)["message"] == told
        assert error_of(get(f"/v1/models/{name}"), 404)["message"] == told
        assert get(f"/playground/server?model={name}").status_code == 404
    assert get("/v1/models", "nothing").json()["data"] == []
    assert post(fleet, None, "nothing").status_code == 404


def test_a_model_that_hangs_with_every_place_taken_leaves_room_for_another(fleet):
    released, stuck = Future(), fleet.decoders["chat"]

    async def hang():
        await asyncio.wrap_future(released)
        raise ConnectionAbortedError

    stuck.says("a", then=hang)
    with ThreadPoolExecutor(MAX_REQUESTS) as pool:
        try:
            for count in range(1, MAX_REQUESTS + 1):
                pool.submit(post, fleet, "chat")
                wait_until(lambda count=count: stuck.num_active == count)
            assert post(fleet, "chat").status_code == 429
            assert post(fleet, "ocr").status_code == 200
        finally:
            released.set_result(None)


def test_metrics_and_the_log_tell_models_apart(fleet):
    post(fleet, "ocr"), post(fleet, "starting"), post(fleet, "a name that a user typed")
    for name in ("tokens_total", "time_to_first_token_seconds_count", "request_seconds_count"):
        assert fleet.metric(f"chiasm_{name}", model="ocr", variant="ocr")
    assert fleet.metric("chiasm_requests_total", model="starting", status="503")
    assert fleet.metric("chiasm_tenant_tokens_total", tenant="all", model="ocr")
    ready = {"role": "decoder", "state": "ready"}
    assert [fleet.metric("chiasm_peers", model=m, **ready) for m in ("ocr", "starting")] == [1, 0]
    assert "typed" not in fleet.http.get("/metrics").text
    wait_until(lambda: re.search(r'"variant": ?"ocr"', fleet.log))


@pytest.mark.slow
def test_the_load_test_mixes_them(fleet, tmp_path):
    load = flags(scenario="text", requests=80, concurrency=2, output=tmp_path / "out.json")
    done = run_chiasm("loadtest", "--url", fleet.url, "--api-key=none", "--model=chat=3,ocr", *load)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads((tmp_path / "out.json").read_text())["models"]
    counts = {name: len(decoder.starts) for name, decoder in fleet.decoders.items()}
    assert {name: own["completed"] for name, own in figures.items()} == counts
    assert 8 <= counts["ocr"] <= 32  # three standard deviations around 20
    assert "ocr: completed" in done.stdout


@pytest.mark.slow
def test_a_batch_keeps_each_answer_by_its_own_models_weights(fleet, tmp_path):
    lines = [
        {"custom_id": name, "url": CHAT, "body": {"model": name, "messages": HELLO}}
        for name in fleet.decoders
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    for _ in range(2):
        options = flags(url=fleet.url, api_key="none")
        done = run_chiasm("run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", *options)
        assert done.returncode == 0, done.stderr
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    weights = {result["custom_id"]: result["chiasm"]["weights_id"] for result in results}
    assert weights == {name: d._description.weights_id for name, d in fleet.decoders.items()}
    assert [len(decoder.starts) for decoder in fleet.decoders.values()] == [1, 1]
