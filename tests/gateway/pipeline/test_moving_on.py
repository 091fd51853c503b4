"""Calls that must not be lost while replicas come and go, over scripted decoders."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import openai
import pytest

from chiasm.runtime.errors import Overloaded, Unavailable
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import Gateway, unfinished_upload, wait_until
from tests.support.proxy import proxy_to
from tests.support.replies import CHAT, CLOCK, HELLO, error_of, events, kimi_calls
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


@contextmanager
def in_their_order(model, count):
    """A gateway, and its decoders in the order in which it tries them for HELLO."""
    with ExitStack() as running:
        decoders = [running.enter_context(ScriptedDecoder(model)) for _ in range(count)]
        gateway = running.enter_context(before(*decoders, model=model))
        gateway.wait_for_decoders(count)
        ordered = []
        for _ in decoders:
            gateway.chat(*HELLO)
            ordered += [d for d in decoders if d.starts and d not in ordered]
            ordered[-1].says("", then=Overloaded("Full."))
        yield gateway, *ordered


def joined(chunks, field):
    return "".join(getattr(chunk.choices[0].delta, field, None) or "" for chunk in chunks)


def test_reasoning_calls_and_stop_strings_carry_over_a_move(tiny):
    with in_their_order(tiny("kimi-k2.5"), 2) as (gateway, first, second):
        text = "I wonder.</think>Let me see." + kimi_calls(("get_time", '{"zone": "Åre"}'))
        for cut in (4, text.index("see"), text.index("Åre")):
            first.says(text[:cut], then=Unavailable("It has died."))
            second.says(text[cut:])
            chunks = list(gateway.chat(*HELLO, tools=[CLOCK], stream=True, max_tokens=999))
            assert (joined(chunks, "reasoning"), joined(chunks, "content")) == (
                "I wonder.",
                "Let me see.",
            )
            calls = [c for chunk in chunks for c in chunk.choices[0].delta.tool_calls or ()]
            assert "".join(call.function.arguments for call in calls) == '{"zone": "Åre"}'
            (progress,) = second.starts[0].resumed
            assert first.tokenizer.decode(progress.token_ids, False) == text[:cut]
        first.says("</think>One ST", then=Unavailable("It has died."))
        second.says("OP two")
        assert joined(gateway.chat(*HELLO, stop="STOP", stream=True), "content") == "One "


def test_an_answer_that_has_begun_waits_for_room(model):
    with in_their_order(model, 2) as (gateway, first, second), ThreadPoolExecutor(1) as pool:
        first.says("One", then=Unavailable("It has died."))
        second.says("", then=Overloaded("Full."))
        reply = pool.submit(gateway.chat, *HELLO)
        wait_until(lambda: second.starts and first.says("", then=Overloaded("Full.")) is None)
        wait_until(lambda: len(second.starts) > 2)
        second.says(" two")
        assert reply.result().choices[0].message.content.endswith("One two")


def test_a_request_that_kills_decoders_spares_the_fourth(model):
    with in_their_order(model, 4) as (gateway, *decoders):
        for decoder in decoders:
            decoder.says("a", then=Unavailable("It has died."))
        *_, last = events(gateway.http.post(CHAT, json={"messages": HELLO, "stream": True}))
        assert last["error"]["code"] == "stream_interrupted"
        assert [len(decoder.starts) for decoder in decoders] == [1, 1, 1, 0]


def test_a_stream_outlasts_a_drain(model):
    old, new = ScriptedDecoder(model), ScriptedDecoder(model)
    old.says("One", then=asyncio.Future)
    new.says(" two")
    with before(old, new, model=model) as gateway, ExitStack() as later:
        with old:
            gateway.wait_for_decoders(1)
            stream = gateway.chat(*HELLO, stream=True)
            later.enter_context(new)
            gateway.wait_for_decoders(2)
        assert joined(stream, "content") == "One two"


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
