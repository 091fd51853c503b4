"""Parts that are slow, or hang with their ports open."""

import asyncio
import json
import os
import subprocess
import threading
from contextlib import suppress

import httpx
import psutil
import pytest

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import free_port
from chiasm.runtime.watchdog import unless_stalled
from tests.support.photos import noise, user
from tests.support.processes import CHIASM, Gateway, Service, wait_until
from tests.support.replies import CHAT, HELLO, error_of
from tests.support.scripted import ScriptedDecoder, scripted_stack

pytestmark = pytest.mark.slow


@pytest.mark.slow
def test_a_slow_encoder_gets_less_work(tiny):
    model, port = tiny("kimi-vl"), free_port()
    with (
        Service("encoder", model, port=port, encoder_threads=1) as slow,
        scripted_stack(model, encoder={"encoder_threads": 1}) as stack,
        Service(
            "preprocessor", model, encoder_peers=f"{slow.address},{stack.encoder.address}"
        ) as both,
        Gateway(
            model, preprocessor_peers=both.address, decoder_peers=stack.decoder.address
        ) as front,
    ):
        front.wait_ready()
        wait_until(lambda: both.metric("chiasm_peers", state="ready") == 2, 120)

        def share(seeds):
            with slow.growth("chiasm_encoded_units_total") as encoded:
                for seed in seeds:
                    front.chat(user(noise((448, 448), seed)))
                return encoded() / len(seeds)

        assert share(range(30)) > 0.15
        with slow.slowed(0.03):
            share(range(30, 50))
            assert share(range(50, 90)) <= 0.15


@pytest.mark.slow
def test_a_slow_decoder_gets_less_work(tiny):
    with ScriptedDecoder(tiny("smolvlm")) as slow, ScriptedDecoder(tiny("smolvlm")) as quick:
        for decoder, pause_s in ((slow, 0.1), (quick, 0.005)):
            decoder.says(" one" * 7)
            decoder.pause_s = pause_s
        with Gateway(tiny("smolvlm"), decoder_peers=f"{slow.address},{quick.address}") as front:
            front.wait_for_decoders(2)
            for number in range(60):
                front.chat(user(f"Conversation {number}"), max_tokens=8)
    assert 3 <= len(slow.starts) <= 12


@pytest.mark.slow
def test_a_call_to_a_peer_whose_loop_hangs_ends(tiny):
    release = threading.Event()

    async def hang():
        release.wait(120)

    with ScriptedDecoder(tiny("smolvlm")) as decoder:
        decoder.says("ok", then=hang)
        with Gateway(tiny("smolvlm"), decoder_peers=decoder.address) as front:
            front.wait_for_decoders()
            try:
                error = error_of(front.http.post(CHAT, json={"messages": HELLO}), 503)
                assert "stopped answering" in error["message"]
                assert front.metric("chiasm_peers", role="decoder", state="ready") == 0
            finally:
                decoder.says("ok")
                release.set()
            front.wait_for_decoders()
            front.chat(*HELLO)


def test_idle_work_is_a_stall_and_busy_work_is_not_unless_it_spins_on_a_gpu():
    with (
        subprocess.Popen(["sleep", "60"]) as idle,
        subprocess.Popen(
            ["timeout", "--foreground", "60", "sh", "-c", "while :; do :; done"]
        ) as busy,
    ):
        spinning = wait_until(psutil.Process(busy.pid).children)
        cases = [([psutil.Process(idle.pid)], False), (spinning, False), (spinning, True)]

        async def outcomes():
            waits = (unless_stalled(asyncio.sleep(9, "done"), "it", p, 1, gpu) for p, gpu in cases)
            return await asyncio.gather(*waits, return_exceptions=True)

        hung, long, spun = asyncio.run(outcomes())
        idle.terminate()
        busy.terminate()
    assert (type(hung), long, type(spun)) == (StartupError, "done", StartupError)


@pytest.mark.parametrize("sink", ["a stalled reader", "a full disk"])
def test_a_log_that_cannot_be_written_stops_nothing(tiny, sink):
    reader, writer = os.pipe() if "reader" in sink else (None, os.open("/dev/full", os.O_WRONLY))
    port = free_port()
    command = [CHIASM, "gateway", tiny("smolvlm"), "--port", str(port)]
    with subprocess.Popen(command, stderr=writer) as gateway, httpx.Client(timeout=20) as client:
        os.close(writer)

        def answers():
            with suppress(httpx.ConnectError):
                return client.post(f"http://127.0.0.1:{port}{CHAT}", json={}).status_code == 400

        try:
            wait_until(answers, 60)
            assert all(answers() for _ in range(500))  # a pipe holds some 200 lines
            if not reader:
                page = client.get(f"http://127.0.0.1:{port}/metrics").text
                assert "chiasm_log_lines_dropped_total 50" in page
        finally:
            gateway.terminate()
        if reader:
            with os.fdopen(reader) as lines:
                assert sum(json.loads(line).get("status") == 400 for line in lines) == 501
