from tests.support.processes import run_chiasm


def test_the_mix_of_builds_that_pip_makes_gets_one_line(tmp_path, monkeypatch):
    """Only the packages' metadata is faked: the real mix takes gigabytes to install."""
    (info := tmp_path / "torch-2.13.0+cpu.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch\nVersion: 2.13.0+cpu\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (line,) = run_chiasm("serve").stderr.splitlines()
    assert "torch 2.13.0+cpu cannot load this torchvision; install Chiasm" in line
