"""Calls that must not be lost while replicas come and go, over scripted decoders."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Gateway, unfinished_upload, wait_until
from tests.support.proxy import proxy_to
from tests.support.replies import CHAT, HELLO, error_of
from tests.support.scripted import ScriptedDecoder

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tiny):
    return tiny("smolvlm")


def before(*decoders, model, **options):
    return Gateway(model, decoder_peers=",".join(d.address for d in decoders), **options)


def test_a_draining_gateway_sends_every_open_connection_elsewhere(model):
    with (
        ScriptedDecoder(model) as decoder,
        before(decoder, model=model) as old,
        before(decoder, model=model) as new,
        proxy_to(old.port) as service,  # like a Kubernetes Service, it moves only new connections
        ThreadPoolExecutor(6) as pool,
    ):
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{service.server_address[1]}/v1", api_key="-"
        )

        def ask(_):
            reply = client.chat.completions.create(model=str(model), messages=HELLO)
            return reply.choices[0].message.content

        old.wait_for_decoders(), new.wait_for_decoders()
        decoder.says("ok", delay_s=0.3)
        assert list(pool.map(ask, range(6))) == ["ok"] * 6  # more connections than retries
        with unfinished_upload(old):
            wait_until(lambda: old.metric("chiasm_budget_used", budget="max-requests"))
            service.target = new.port
            old.process.terminate()
            wait_until(lambda: "draining" in old.log)
            assert ask(0) == "ok"
            assert old.http.post(CHAT, json={"messages": HELLO}).headers["connection"] == "close"


def test_a_request_moves_to_a_decoder_that_became_ready_after_it_began(model):
    old, new = ScriptedDecoder(model), ScriptedDecoder(model)
    old.says("late", delay_s=60)
    with before(old, new, model=model) as gateway, ThreadPoolExecutor(1) as pool:
        with old:
            gateway.wait_for_decoders(1)
            reply = pool.submit(gateway.chat, *HELLO)
            wait_until(lambda: old.num_active)
            new.__enter__()
            gateway.wait_for_decoders(2)
        try:
            assert reply.result().choices[0].message.content == "ok"
        finally:
            new.__exit__()


def test_an_adapter_whose_decoder_is_down_is_unavailable_and_not_unknown(model):
    tuned, plain = ScriptedDecoder(model, adapters=["tuned"]), ScriptedDecoder(model)
    with plain, before(tuned, plain, model=model) as gateway:

        def status(name):
            return gateway.http.post(CHAT, json={"model": name, "messages": HELLO}).status_code

        gateway.wait_for_decoders(1)
        assert status("tuned") == 503
        with tuned:
            gateway.wait_for_decoders(2)
            assert (status("tuned"), status("misspelt")) == (200, 404)
        gateway.wait_for_decoders(1)
        assert status("tuned") == 503


def test_an_upload_does_not_cut_a_running_stream(model):
    budget = 4 * 2**20
    with (
        ScriptedDecoder(model, max_model_len=50_000) as decoder,
        before(decoder, model=model, max_held_bytes=budget) as gateway,
    ):
        decoder.says("7 " * 3000, group=50)
        decoder.pause_s = 0.01
        gateway.wait_for_decoders()
        with (
            gateway.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as reply,
            unfinished_upload(gateway, length=budget - 1000) as upload,
        ):
            with suppress(ConnectionError):
                upload.sendall(b" " * (budget - 2000))
            *_, last = (json.loads(x[6:]) for x in reply.iter_lines() if x.startswith("data: {"))
    assert last["choices"][0]["finish_reason"] == "stop"


def test_a_gateway_never_serves_another_fine_tune_under_its_own_name(model, tmp_path):
    other = write_checkpoint("smolvlm", tmp_path, seed=1)
    own = ScriptedDecoder(model)
    with ScriptedDecoder(other) as first, before(first, own, model=model) as gateway:
        wait_until(lambda: "its weights_id is" in gateway.log)
        error_of(gateway.http.post(CHAT, json={"messages": HELLO}), 503)
        with own:
            gateway.wait_for_decoders(1)
            gateway.chat(*HELLO)
    assert (len(first.starts), len(own.starts)) == (0, 1)
