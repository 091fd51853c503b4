import signal
import socket
from types import SimpleNamespace

import grpc
import pytest

from chiasm.gateway.fleet.models_file import Listed
from chiasm.runtime.settings import DEFAULT_MODEL
from chiasm.tools.launcher import children, main
from chiasm.tools.launcher.settings import ServeSettings
from tests.support.encoders import describe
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


def test_a_model_without_a_tuned_tower_gets_one_line_if_one_is_asked_for(tmp_path, unused_tcp_port):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    line = one_line(
        run_chiasm("serve", tmp_path, "--port", unused_tcp_port, "--encoder-impl=native")
    )
    assert "model_type bert, and Chiasm's own towers are for kimi_vl" in line


def test_a_bad_setting_is_named_as_flag_and_variable(monkeypatch):
    monkeypatch.setenv("CHIASM_MAX_BODY_BYTES", "plenty")
    assert "--max-body-bytes (CHIASM_MAX_BODY_BYTES)" in one_line(run_chiasm("gateway"))


def test_every_service_gets_one_commit_and_those_that_parse_input_no_token(
    smolvlm, monkeypatch, tmp_path
):
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    listed = Listed(main._download(ServeSettings(model=DEFAULT_MODEL)))
    (wave,) = children.services([listed], [], tmp_path)
    assert {child.environment["CHIASM_MODEL"] for child in wave} == {str(smolvlm)}
    assert {child.name for child in wave if "HF_TOKEN" in child.environment} == {
        "encoder",
        "decoder",
    }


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
def test_a_frozen_service_is_started_again_also_with_mutual_tls(tiny):
    with Serve(tiny("smolvlm"), api_key="none", max_model_len=256) as serve:
        serve.http.headers["x-api-key"] = "none"
        frozen = serve.wait_ready().child("preprocessor")
        address = f"127.0.0.1:{frozen.environ()['CHIASM_PORT']}"
        with pytest.raises(grpc.RpcError):  # a key turns it on
            describe(SimpleNamespace(address=address))
        frozen.suspend()
        wait_until(lambda: "preprocessor stopped (it had stopped answering)" in serve.log, 90)
        body = {"messages": [user(noise((56, 56)), detail="low")], "max_tokens": 1}
        wait_until(lambda: serve.http.post(CHAT, json=body).status_code == 200, 60)
        assert all_gone([frozen])
