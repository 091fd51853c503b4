"""Only the package's metadata is faked: another vLLM takes gigabytes to install."""

import tomllib
from pathlib import Path

import pytest

from chiasm.decoder.engine.device import engine_device
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.installation import TESTED_VLLM, require_engine
from tests.support.processes import run_chiasm

ROOT = Path(__file__).parents[2]


@pytest.fixture
def install_vllm(tmp_path, monkeypatch):
    def install(version):
        (info := tmp_path / f"vllm-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


@pytest.mark.parametrize("command", ["serve", "decoder"])
def test_an_untested_vllm_is_refused_unless_the_user_insists(install_vllm, command):
    install_vllm("0.99.0")
    (line,) = run_chiasm(command).stderr.splitlines()
    assert f"not 0.99.0; install vllm=={TESTED_VLLM}, or give --allow-untested-vllm" in line
    require_engine(allow_untested=True)


def test_a_cpu_build_of_the_tested_release_is_taken(install_vllm, monkeypatch):
    install_vllm(f"{TESTED_VLLM}+cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    require_engine(allow_untested=False)
    assert engine_device("auto") == "cpu"
    with pytest.raises(StartupError, match="CPU build"):
        engine_device("cuda")


def test_the_extras_and_the_image_name_the_tested_release():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert f"vllm=={TESTED_VLLM}" in set(extras["cpu"]) & set(extras["gpu"])
    assert f"vllm-openai:v{TESTED_VLLM}\n" in (ROOT / "deploy/docker/Dockerfile.gpu").read_text()
