"""HTTPS on the gateway, and mutual TLS between the services."""

import socket
import ssl
from contextlib import ExitStack, suppress

import grpc
import httpx
import psutil
import pytest
import trustme

from chiasm.runtime.host.machine import free_port
from chiasm.wire.v1.peer_pb2 import DescribeRequest
from chiasm.wire.v1.peer_pb2_grpc import PeerServiceStub
from tests.support.certificates import write_certificate
from tests.support.photos import noise, user
from tests.support.processes import Gateway, run_chiasm, wait_until
from tests.support.replies import CHAT, HELLO, events
from tests.support.scripted import ScriptedDecoder, scripted_stack

pytestmark = pytest.mark.slow


def outcome(service, folder=None):
    """Of a call from a client with the certificate in this folder."""
    channel = grpc.insecure_channel(service.address)
    if folder:
        files = [folder / name for name in ("ca.crt", "tls.key", "tls.crt")]
        credentials = grpc.ssl_channel_credentials(*(f.read_bytes() for f in files if f.exists()))
        name = [("grpc.ssl_target_name_override", "chiasm")]
        channel = grpc.secure_channel(service.address, credentials, name)
    with channel:
        return PeerServiceStub(channel).Describe.future(DescribeRequest(), timeout=10).code().name


def test_only_our_certificates_get_in_and_they_rotate_without_a_restart(tiny, tmp_path):
    old, new = trustme.CA(), trustme.CA()
    ours = write_certificate(tmp_path / "ours", old)
    with scripted_stack(tiny("smolvlm"), tls_dir=ours) as stack:
        stack.chat(user(noise((56, 56)), detail="low"))
        bare = write_certificate(tmp_path / "bare", old)
        (bare / "tls.key").unlink()
        (bare / "tls.crt").unlink()
        foreign = write_certificate(tmp_path / "foreign", new, trusted=[old])
        neighbour = write_certificate(tmp_path / "neighbour", old, "billing")
        for service in (stack.preprocessor, stack.encoder, stack.decoder):
            assert [outcome(service, f) for f in (ours, None, bare, foreign, neighbour)] == [
                "OK",
                *["UNAVAILABLE"] * 3,
                "PERMISSION_DENIED",
            ]
        assert stack.encoder.health() == "SERVING"  # on the port for probes

        former = write_certificate(tmp_path / "former", old, trusted=[new])
        write_certificate(ours, new)
        stack.chat(user(noise((56, 56), 1), detail="low"))
        wait_until(lambda: outcome(stack.preprocessor, ours) == "OK")
        assert outcome(stack.preprocessor, former) == "UNAVAILABLE"
        stack.encoder.kill()  # so that the preprocessor must connect anew, as a client
        stack.encoder.start()
        stack.encoder.wait_ready()
        wait_until(lambda: stack.preprocessor.metric("chiasm_peers", state="ready"))
        stack.chat(user(noise((56, 56), 2), detail="low"))


def test_https_with_clients_certificates_rotation_and_a_plain_port_for_probes(tiny, tmp_path):
    old, new, probe_port = trustme.CA(), trustme.CA(), free_port()
    write_certificate(tmp_path, old, "127.0.0.1")
    files = {"certfile": "tls.crt", "keyfile": "tls.key", "ca_certs": "ca.crt"}
    options = {f"ssl_{flag}": tmp_path / name for flag, name in files.items()}
    options |= {"ssl_cert_reqs": 2, "enable_ssl_refresh": True, "probe_port": probe_port}
    options["max_connections"] = 10

    def chat(authority, *, identified=True):
        context = ssl.create_default_context()
        authority.configure_trust(context)
        if identified:
            authority.issue_cert("client").configure_cert(context)
        with suppress(httpx.TransportError):
            body = {"messages": [user("x " * 2000)], "stream": True, "padding": "x" * 2**20}
            url = gateway.url.replace("http", "https")
            return events(httpx.post(url + CHAT, json=body, verify=context))

    with (
        ScriptedDecoder(tiny("smolvlm")) as decoder,
        Gateway(tiny("smolvlm"), decoder_peers=decoder.address, **options) as gateway,
    ):
        gateway.metrics_port = probe_port
        gateway.wait_for_decoders()
        assert chat(old)[-1] == "[DONE]"
        assert not chat(old, identified=False)
        with pytest.raises(httpx.TransportError):
            gateway.http.get("/health")
        with ExitStack() as silent:  # handshakes that never begin
            for _ in range(60):
                silent.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
            assert chat(old)
            assert gateway.metric("chiasm_connections_dropped_total", cause="crowded") >= 40
            assert psutil.Process(gateway.process.pid).num_fds() < 60
        probes = httpx.Client(base_url=f"http://127.0.0.1:{probe_port}")
        assert probes.get("/health").status_code == 200
        assert probes.post(CHAT, json={"messages": HELLO}).status_code == 404
        write_certificate(tmp_path, new, "127.0.0.1")
        wait_until(lambda: chat(new))
        assert not chat(old)
        assert "Traceback" not in gateway.log


def test_a_key_that_is_not_the_certificates_stops_the_start(tiny, tmp_path):
    write_certificate(tmp_path, trustme.CA())
    trustme.CA().private_key_pem.write_to_path(tmp_path / "tls.key")
    for flags in (["--peer-tls-dir", tmp_path], ["--ssl-keyfile", tmp_path / "tls.key"]):
        run = run_chiasm("gateway", tiny("smolvlm"), "--port", free_port(), *flags)
        assert (run.returncode, "cert" in run.stderr) == (1, True), run.stderr
