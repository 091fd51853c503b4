"""Limits, cancellation and what can be seen of them. The decoder is scripted: no engine starts."""

import asyncio
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from chiasm.wire.v1.common_pb2 import UnitShape
from tests.support.checkpoints import write_checkpoint
from tests.support.encoders import pixels_withheld
from tests.support.photos import file_of, image_part, noise, user
from tests.support.processes import Gateway, Service, wait_until
from tests.support.replies import CHAT, HELLO, error_of
from tests.support.scripted import ScriptedDecoder, scripted_stack
from tests.support.web import web_server

pytestmark = pytest.mark.slow

ENCODED = "chiasm_encoded_units_total"
LARGE = [noise((448, 448), seed) for seed in range(256)]
LARGE_UNIT = UnitShape(frames=1, height=448, width=448, num_rows=256)


@pytest.fixture(scope="module")
def running(tiny, collector):
    traced = {"otlp_traces_endpoint": collector.url}
    preprocessor = {
        "allowed_private_hosts": "127.0.0.1",
        "decode_workers": 2,
        "max_media_requests": 3,
    }
    with scripted_stack(
        tiny("kimi-vl"),
        gateway=traced | {"max_requests": 5, "client_timeout": 3},
        preprocessor=traced | preprocessor,
        encoder=traced | {"encoder_threads": 1},
        max_model_len=100_000,
    ) as stack:
        yield stack


@pytest.fixture
def stack(running):
    running.decoder.says("ok")
    yield running
    for service in (running, running.preprocessor, running.encoder):
        wait_until(lambda: service.metric("chiasm_budget_used") == 0)  # noqa: B023


@contextmanager
def abandoned(stack, *messages, **fields):
    """A client that sends a request, reads nothing, and leaves at the end of the block."""
    body = json.dumps({"messages": messages} | fields)
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", stack.port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        yield


def used(service, budget):
    return service.metric("chiasm_budget_used", budget=budget)


def test_small_requests_pass_a_256_image_one_and_its_client_can_cancel_it(stack):
    with stack.encoder.growth(ENCODED) as encoded:
        with abandoned(stack, user(*(image_part(file_of(i, "JPEG")) for i in LARGE))):
            wait_until(lambda: stack.encoder.metric("chiasm_encoder_backlog_patches") > 10_000, 60)
            for budget in ("max-media-bytes", "max-backlog-tokens", "max-pixel-bytes"):
                assert used(stack.preprocessor, budget) > 0
            assert used(stack, "max-held-bytes") > 0 < used(stack.encoder, "max-queued-bytes")
            stack.chat(*HELLO)
            stack.chat(user(noise((56, 56), 999)))
        wait_until(lambda: stack.encoder.metric("chiasm_encoder_backlog_patches") == 0)
        wait_until(lambda: used(stack.preprocessor, "max-media-requests") == 0)
        assert encoded() < 200
    assert stack.encoder.metric("chiasm_encoder_batch_fill_ratio_sum") > 1


def test_full_stages_refuse_at_once_and_leaving_cancels_a_fetch(stack):
    with web_server() as web:
        hung_up = []
        web.routes["/slow"] = lambda handler: hung_up.append(handler.rfile.read(1))
        slow = user(image_part(f"{web.url}/slow"))
        with abandoned(stack, slow), abandoned(stack, slow), abandoned(stack, slow):
            wait_until(lambda: len(web.seen) == 3)
            refused = stack.http.post(CHAT, json={"messages": [user(noise((28, 28)))]})
            assert "--max-media-requests" in error_of(refused, 429)["message"]
            stack.chat(*HELLO)
            stack.decoder.says("ok", then=asyncio.Event().wait)
            with abandoned(stack, *HELLO), abandoned(stack, *HELLO):
                wait_until(lambda: stack.decoder.num_active == 2)
                refused = stack.http.post(CHAT, json={"messages": HELLO})
                assert "--max-requests" in error_of(refused, 429)["message"]
        wait_until(lambda: hung_up == [b""] * 3, 10)


def test_a_reader_that_stalls_holds_the_decoder_back_and_is_dropped(stack):
    stack.decoder.says(" one" * 80_000, group=20)  # some 100 MB of events
    gateway = psutil.Process(stack.process.pid)
    before = peak = gateway.memory_info().rss
    with abandoned(stack, *HELLO, stream=True, logprobs=True, top_logprobs=20):
        wait_until(lambda: stack.decoder.num_active == 1)
        deadline = time.monotonic() + 30
        while used(stack, "max-requests") and time.monotonic() < deadline:
            peak = max(peak, gateway.memory_info().rss)
        wait_until(lambda: stack.decoder.num_active == 0, 5)
    assert peak - before < 40_000_000


def test_a_file_that_kills_its_worker_fails_only_its_own_request(stack):
    """No known file crashes the decoders, so a worker is sent the signal. Both are stopped first,
    so that each still holds its request's file when the signal comes."""
    doomed, spared = workers = stack.preprocessor.descendants()
    bodies = [{"messages": [user(noise((90, 90), seed))]} for seed in (996, 998)]
    for worker in workers:
        worker.suspend()
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda body: stack.http.post(CHAT, json=body), bodies)
        wait_until(lambda: used(stack.preprocessor, "max-media-requests") == 2)
        time.sleep(1)  # no metric says that an admitted file has reached its worker
        doomed.send_signal(signal.SIGSEGV)
        doomed.resume()
        spared.resume()
        answered, refused = sorted(replies, key=lambda reply: reply.status_code)
    assert answered.json()["choices"][0]["message"]["content"] == "ok"
    assert "crashed its decoder" in error_of(refused)["message"]
    assert stack.preprocessor.metric("chiasm_decode_worker_deaths_total") >= 1
    assert stack.chat(user(*LARGE[:4])).choices[0].message.content == "ok"


def test_one_id_and_one_trace_across_all_hops(stack, collector):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"x-request-id": "my-request", "traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    response = stack.http.post(
        CHAT, json={"messages": [user(noise((56, 56), 997))]}, headers=headers
    )
    assert response.headers["x-request-id"] == "my-request"
    timings = dict(entry.split(";") for entry in response.headers["server-timing"].split(", "))
    assert {"fetch", "preprocess", "encode", "prefill"} < timings.keys()
    assert timings["encoded-units"] == "desc=1"

    for service in (stack, stack.preprocessor, stack.encoder):
        wait_until(lambda: "my-request" in service.log)  # noqa: B023
        lines = [json.loads(line) for line in service.log.splitlines()]
        assert any(line.get("request_id") == "my-request" for line in lines)
    assert stack.decoder.headers["x-request-id"] == "my-request"

    def ours():
        spans = {
            s.name.rpartition("/")[2]: s for s in collector.spans if s.trace_id.hex() == trace_id
        }
        return len(spans) == 3 and spans

    spans = wait_until(ours)
    assert spans["Encode"].parent_span_id == spans["Prepare"].span_id
    assert spans["Prepare"].parent_span_id == spans["completions"].span_id
    assert spans["completions"].span_id.hex() in stack.decoder.headers["traceparent"]


def test_units_spread_over_encoders_and_spill_from_a_full_one(stack, tiny):
    small = {"max_queued_bytes": 800_000, "redis_url": stack.redis.url, "encoder_threads": 1}
    with Service("encoder", tiny("kimi-vl"), **small) as narrow:  # holds one of the large units
        peers = f"{narrow.address},{stack.encoder.address}"
        with (
            Service("preprocessor", tiny("kimi-vl"), encoder_peers=peers) as preprocessor,
            Gateway(
                tiny("kimi-vl"),
                preprocessor_peers=preprocessor.address,
                decoder_peers=stack.decoder.address,
            ) as gateway,
            stack.encoder.growth(ENCODED) as wide_encoded,
        ):
            preprocessor.wait_ready()
            wait_until(lambda: preprocessor.metric("chiasm_peers", state="ready") == 2, 120)
            gateway.wait_ready().chat(user(*LARGE[:40]), extra={"cache_salt": "spill"})
            assert narrow.metric(ENCODED) > 0
            assert narrow.metric(ENCODED) + wide_encoded() == 40
            assert preprocessor.metric("chiasm_peer_spills_total", cause="overloaded") > 0


def test_units_wait_for_a_full_pool_and_the_gauges_show_it(stack, tiny):
    model = tiny("kimi-vl")
    with (
        Service("encoder", model, max_queued_bytes=800_000) as narrow,
        Service("preprocessor", model, encoder_peers=narrow.address) as preprocessor,
        Gateway(
            model, preprocessor_peers=preprocessor.address, decoder_peers=stack.decoder.address
        ) as gateway,
        ThreadPoolExecutor(1) as pool,
    ):
        gateway.wait_ready()
        preprocessor.wait_ready()
        wait_until(lambda: preprocessor.metric("chiasm_peers", state="ready"), 120)
        assert narrow.metric("chiasm_budget_capacity") == 800_000
        with pixels_withheld(narrow, b"held", LARGE_UNIT):
            reply = pool.submit(gateway.chat, user(LARGE[0]))
            wait_until(lambda: preprocessor.metric("chiasm_preprocessor_stalled_units") == 1)
        assert reply.result().choices[0].message.content == "ok"
        assert preprocessor.metric("chiasm_preprocessor_stalled_units") == 0


def test_services_with_other_weights_or_settings_exchange_no_work(stack, tiny, tmp_path):
    retrained = write_checkpoint("kimi-vl", tmp_path / "seed", seed=1)
    other = write_checkpoint(
        "kimi-vl", tmp_path / "limit", preprocessor_config={"in_token_limit": 64}
    )
    with ScriptedDecoder(retrained) as first, ScriptedDecoder(other) as second:
        late = ScriptedDecoder(retrained, weights_id="fine-tuned")
        peers = ",".join(decoder.address for decoder in (first, second, late))
        options = {"preprocessor_peers": stack.preprocessor.address, "decoder_peers": peers}
        with Gateway(retrained, **options).wait_ready() as gateway, late:
            wait_until(lambda: gateway.metric("chiasm_peers", state="mismatched") == 2)
            assert "its config_id is" in gateway.log
            assert "its weights_id is fine-tuned" in gateway.log
            for number in range(8):
                gateway.chat(user(f"Conversation {number}"))
            assert [len(decoder.starts) for decoder in (first, second, late)] == [8, 0, 0]
            response = gateway.http.post(CHAT, json={"messages": [user(noise((56, 56)))]})
            assert error_of(response, 503)["code"] == "fingerprint_mismatch"
