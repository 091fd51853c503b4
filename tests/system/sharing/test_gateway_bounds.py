"""What one client can make a gateway hold."""

import json
import resource
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.gateway.api.body import parse_body
from chiasm.runtime.errors import InvalidRequest
from tests.support.processes import Gateway, wait_until
from tests.support.replies import CHAT, HELLO, error_of
from tests.support.scripted import ScriptedDecoder


@pytest.fixture(scope="module")
def gateway(tiny):
    limits = {"max_connections": 20, "client_timeout": 3, "max_held_bytes": "16MiB"}
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ScriptedDecoder(tiny("smolvlm")) as decoder:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        running = Gateway(tiny("smolvlm"), decoder_peers=decoder.address, **limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        with running:
            running.decoder = decoder
            running.wait_for_decoders()
            yield running


def connect(gateway, words=b""):
    client = socket.create_connection(("127.0.0.1", gateway.port), timeout=30)
    client.sendall(words)
    return client


def all_that_comes(client):
    data = b""
    with suppress(ConnectionResetError):
        while more := client.recv(65536):
            data += more
    return data


def test_the_open_file_limit_is_raised(gateway):
    soft, hard = psutil.Process(gateway.process.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard > 1024


def test_silent_connections_make_room_and_then_time_out(gateway):
    gateway.decoder.says("ok", delay_s=1)
    stream = connect(gateway, b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\n")
    stream.sendall(b'Content-Length: 15\r\n\r\n{"prompt": "a"}')
    wait_until(lambda: gateway.decoder.starts)
    with ExitStack() as clients:
        halves = [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n"] * 50
        silent = [clients.enter_context(connect(gateway, words)) for words in halves]
        assert gateway.metric("chiasm_connections_dropped_total", cause="crowded") > 70
        assert all_that_comes(stream).startswith(b"HTTP/1.1 200")
        assert list(map(all_that_comes, silent)) == [b""] * 100
    assert gateway.metric("chiasm_connections_dropped_total", cause="silent") > 10


def test_large_headers_are_refused_and_endless_ones_cut_off(gateway):
    assert gateway.http.get("/health", headers={"x-large": "x" * 60_000}).status_code == 200
    with connect(gateway, b"GET / HTTP/1.1\r\nx-large: " + b"x" * 70_000 + b"\r\n\r\n") as client:
        assert all_that_comes(client).startswith(b"HTTP/1.1 431")
    with connect(gateway, b"GET / HTTP/1.1\r\nx-large: ") as client, pytest.raises(ConnectionError):
        client.sendall(b"x" * 200 * 2**20)


def test_a_gathered_reply_counts_and_what_can_never_fit_is_a_413(gateway):
    gateway.decoder.says(" one" * 2000, group=50)
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "max_tokens": 2000}
    assert gateway.http.post(CHAT, json=body).status_code == 200
    for large in ({"n": 32}, {"padding": "x" * 17 * 2**20}):
        reply = gateway.http.post(CHAT, json=body | large)
        assert "--max-held-bytes" in error_of(reply, 413)["message"]
    wait_until(lambda: gateway.metric("chiasm_budget_used") == 0)
    assert psutil.Process(gateway.process.pid).memory_info().rss < (400 + 4 * 16) * 2**20


PIECES = st.one_of(
    st.sampled_from(["\\", '"', "\n", "é", "\U0001f600", "<", ", "]),
    st.builds(
        str.__mul__, st.sampled_from(["n", "0", "u00e9", "Ab+/", "[{, "]), st.integers(2030, 2050)
    ),
)


@given(st.lists(st.lists(PIECES).map("".join), max_size=4), st.booleans())
def test_long_strings_are_read_as_the_json_module_reads_them(texts, escaped):
    body = json.dumps({"texts": texts, **dict.fromkeys(texts, 1)}, ensure_ascii=escaped).encode()
    assert parse_body(body, 8) == json.loads(body)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_long_lists_spaces_and_strings_in_each_encoding(encoding):
    strings = {"chinese": "中" * 5000, "plain": "a b" * 5000}
    for body in (strings, strings | {"ids": [1] * 5000}):
        for indent in (None, 5000 // len(body.get("ids", "a"))):
            text = json.dumps(body, ensure_ascii=False, indent=indent)
            assert parse_body(text.encode(encoding), 8) == body


def test_an_error_after_a_long_string_gives_its_real_place():
    with pytest.raises(InvalidRequest, match="column 10010"):
        parse_body(b'{"a": "' + b"x" * 10_000 + b'" 1}', 8)
