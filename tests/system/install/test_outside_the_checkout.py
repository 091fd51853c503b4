"""Chiasm as a user installs it: with no lock, and nothing from the checkout on the path."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from chiasm.runtime.settings import DEFAULT_MODEL
from chiasm.tools.launcher.children import find_redis_server
from tests.support.photos import photo, user
from tests.support.processes import Gateway, Serve, Service, flags, run_chiasm, wait_until
from tests.support.scripted import ScriptedDecoder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[3]
UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "--quiet", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the README's command, and gives the program that it made."""
    (command,) = re.findall(r"^.*uv tool install .*$", (ROOT / "README.md").read_text(), re.M)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(source, extra="[cpu]"):
        places = {"UV_TOOL_DIR": tmp_path / "tools", "UV_TOOL_BIN_DIR": tmp_path / "bin"}
        given = {
            "SOURCE": source,
            "PATH": f"{UV.parent}:{os.environ['PATH']}",
            "UV_PYTHON": sys.executable,
        }
        subprocess.run(
            command.replace("[cpu]", extra), shell=True, check=True, env=os.environ | places | given
        )
        return tmp_path / "bin/chiasm"

    return run


@pytest.mark.engine
@pytest.mark.parametrize(
    "with_redis",
    [True, pytest.param(False, marks=pytest.mark.large)],
    ids=["wheel with Redis", "git without"],
)
def test_serve_describes_a_photo(install, wheel, smolvlm, tmp_path, with_redis):
    program = install(wheel.as_uri() if with_redis else f"git+{ROOT.as_uri()}")
    # PATH keeps the system's programs, which vLLM uses, except for any redis-server.
    (path := tmp_path / "path").mkdir()
    for other in Path("/usr/bin").iterdir():
        if other.name != "redis-server":
            (path / other.name).symlink_to(other)
    if with_redis:
        (path / "redis-server").symlink_to(find_redis_server())

    with Serve(DEFAULT_MODEL, {"PATH": str(path)}, program).wait_ready() as stack:
        reply = stack.chat(user(photo("chelsea"), "What animal is this?", detail="low"))
        assert "cat" in reply.choices[0].message.content
        assert ("redis-server was not found" not in stack.log) == with_redis
        assert stack.metric("chiasm_decoder_units_total", origin="cache") == with_redis
        assert "playground/page.js" in stack.http.get("/").text


def test_the_base_install_runs_the_front_and_the_load_test_without_torch(
    install, wheel, tiny, tmp_path
):
    program, model = install(wheel.as_uri(), extra=""), tiny("smolvlm")
    assert not list(tmp_path.glob("tools/*/lib/*/site-packages/torch*"))
    (line,) = run_chiasm("serve", program=program).stderr.splitlines()
    assert "needs torch; install Chiasm with the cpu or the gpu extra" in line

    with (
        ScriptedDecoder(model) as decoder,
        Service("encoder", model) as encoder,
        Service(
            "preprocessor", model, program=program, encoder_peers=encoder.address
        ) as preprocessor,
        Gateway(
            model,
            program=program,
            preprocessor_peers=preprocessor.address,
            decoder_peers=decoder.address,
        ) as gateway,
    ):
        gateway.wait_ready()
        preprocessor.wait_ready()
        wait_until(lambda: preprocessor.metric("chiasm_peers", state="ready"), 120)
        options = flags(url=gateway.url, scenario="video", requests=2, html="report.html")
        run = run_chiasm("loadtest", *options, program=program)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.large
@pytest.mark.engine
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_plain_pip_installs_a_server(wheel, tiny, tmp_path, monkeypatch, source):
    (command,) = re.findall(r"^pip install .*$", (ROOT / "README.md").read_text(), re.M)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv(
        "SOURCE", wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    )
    subprocess.run([sys.executable, "-m", "venv", "own"], check=True)
    try:
        subprocess.run(f"own/bin/{command} --quiet --no-compile", shell=True, check=True)
        with Serve(tiny("smolvlm"), program=tmp_path / "own/bin/chiasm").wait_ready() as stack:
            reply = stack.chat(user(photo("chelsea"), "What is this?", detail="low"))
            assert reply.choices[0].token_ids
    finally:
        shutil.rmtree("own")  # several GB
