"""`--host ::`, as the chart gives it, in a network of its own that has only loopback."""

import socket
import subprocess
import sys

import pytest

from chiasm.runtime.settings import Settings

PROBE = """
import sys, httpx
from tests.support.replies import CHAT
from tests.support.photos import noise, user
from tests.support.processes import Gateway, Service, wait_until
from tests.support.scripted import ScriptedDecoder

model, both = sys.argv[1], {"env": {"CHIASM_HOST": "::"}}
encoder = Service("encoder", model, **both)
preprocessor = Service("preprocessor", model, encoder_peers=f"[::1]:{encoder.port}", **both)
with encoder, preprocessor, ScriptedDecoder(model) as decoder:
    peers = {"preprocessor_peers": f"[::1]:{preprocessor.port}", "decoder_peers": decoder.address}
    with Gateway(model, **peers, **both) as gateway:
        for service in (encoder, preprocessor, gateway):
            service.wait_ready()  # which it asks over IPv4
            for host in ("127.0.0.1", "[::1]"):
                httpx.get(f"http://{host}:{service.metrics_port}/metrics").raise_for_status()
        wait_until(lambda: preprocessor.metric("chiasm_peers", state="ready"))
        body = {"messages": [user(noise((64, 64)), detail="low")]}
        reply = httpx.post(f"http://[::1]:{gateway.port}{CHAT}", json=body, timeout=60)
        assert reply.is_success, reply.text
        print(reply.json()["choices"][0]["message"]["content"])
"""


@pytest.mark.slow
def test_services_answer_over_ipv4_and_ipv6(tiny):
    loopback_only = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && "$@"',
        "sh",
    ]
    command = [*loopback_only, sys.executable, "-c", PROBE, tiny("smolvlm")]
    assert "ok" in subprocess.check_output(command, text=True, timeout=300).splitlines()


def test_a_kernel_without_ipv6_gets_ipv4(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    assert Settings(host="::").host == "0.0.0.0"
