import signal
import socket

import pytest
import trustme

from tests.support.certificates import write_certificate
from tests.support.photos import noise, user
from tests.support.processes import Serve, all_gone, run_chiasm, wait_until
from tests.support.replies import CHAT


def one_line(result):
    assert result.returncode == 1
    (line,) = (result.stdout + result.stderr).splitlines()
    return line


def test_a_busy_port_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = one_line(run_chiasm("serve", "--port", port))
    assert f"127.0.0.1:{port} (address already in use); set another --port" in line


@pytest.mark.parametrize("model", ["no-such-owner/no-such-model", "./no/such/folder"])
def test_an_unknown_model_gets_one_line(model, unused_tcp_port):
    assert model in one_line(run_chiasm("serve", model, "--port", unused_tcp_port))


def test_a_model_of_another_family_gets_one_line(tmp_path, unused_tcp_port):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    line = one_line(run_chiasm("serve", tmp_path, "--port", unused_tcp_port))
    assert "model_type bert; Chiasm serves" in line


def test_a_bad_setting_is_named_as_flag_and_variable(monkeypatch):
    monkeypatch.setenv("CHIASM_MAX_BODY_BYTES", "plenty")
    assert "--max-body-bytes (CHIASM_MAX_BODY_BYTES)" in one_line(run_chiasm("gateway"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_launcher_that_is_stopped_while_it_starts(smolvlm, number):
    with Serve(smolvlm) as serve:
        wait_until(lambda: "Started preprocessor" in serve.log, 120)
        descendants = serve.descendants()
        assert len(descendants) >= 7  # four services, a decode worker, Redis and the reaper
        serve.signal_all(number)
        wait_until(lambda: all_gone(descendants))
        assert "Traceback" not in serve.log


@pytest.mark.slow
@pytest.mark.engine
def test_a_frozen_service_is_started_again_also_with_mutual_tls(tiny, tmp_path):
    write_certificate(tmp_path, trustme.CA())
    with Serve(tiny("smolvlm"), peer_tls_dir=tmp_path, max_model_len=256) as serve:
        frozen = serve.wait_ready().child("preprocessor")
        frozen.suspend()
        wait_until(lambda: "preprocessor stopped (it had stopped answering)" in serve.log, 90)
        body = {"messages": [user(noise((56, 56)), detail="low")], "max_tokens": 1}
        wait_until(lambda: serve.http.post(CHAT, json=body).status_code == 200, 60)
        assert all_gone([frozen])
