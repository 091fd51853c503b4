"""Only the arithmetic, and a stand-in for NVIDIA's library: none of this has met a GPU."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pynvml
import pytest

from chiasm.gateway.fleet.models_file import Listed
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host import nvidia
from chiasm.runtime.host.machine import free_port
from chiasm.tools.launcher import children
from chiasm.tools.launcher.gpus import usable_gpus
from chiasm.tools.launcher.settings import ServeSettings
from tests.support.processes import flags, run_chiasm, users_environment


def started(gpus, *models, **options):
    """Each wave's GPU services, with the GPUs that each sees and its share of them."""
    shares = ("CHIASM_ENCODER_GPU_MEMORY_FRACTION", "CHIASM_GPU_MEMORY_UTILIZATION")
    listed = [
        Listed(ServeSettings(**options, **own), str(n)) for n, own in enumerate(models or [{}])
    ]
    with TemporaryDirectory() as folder:
        waves = children.services(listed, list(gpus), Path(folder))
    return [
        {
            child.name: (child.environment["CUDA_VISIBLE_DEVICES"], float(child.environment[share]))
            for child in wave
            for share in shares
            if share in child.environment
        }
        for wave in waves
    ]


def test_on_one_gpu_the_encoder_is_capped_and_starts_before_the_engine_measures():
    assert started("0") == [{"encoder": ("0", 0.1)}, {"decoder": ("0", 0.82)}, {}]
    assert started("0", decoders=2, encoders=2)[1:3] == [
        {f"decoder-{n}": ("0", 0.36)} for n in (0, 1)
    ]


def test_replicas_spread_over_the_gpus():
    assert started("4567", decoders=2, encoders=2, tensor_parallel_size=2)[:3] == [
        {"encoder-0": ("7", 0.1), "encoder-1": ("6", 0.1)},
        {"decoder-0": ("4,5", 0.82)},
        {"decoder-1": ("6,7", 0.82)},
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tensor_parallel_size": 2}, "needs 2 GPUs"),
        ({"data_parallel_size": 4}, "needs 4 GPUs"),
        ({"encoders": 10}, "no room"),
    ],
)
def test_what_cannot_fit_is_refused(options, complaint):
    with pytest.raises(StartupError, match=complaint):
        started("0", **options)


@pytest.fixture
def card(tmp_path, monkeypatch):
    def plug_in(driver="580.65.06", cuda=13000, free=81000, total=81559):
        answers = {
            "nvmlInit": None,
            "nvmlShutdown": None,
            "nvmlSystemGetDriverVersion": driver,
            "nvmlSystemGetCudaDriverVersion_v2": cuda,
            "nvmlDeviceGetCount": 1,
            "nvmlDeviceGetHandleByIndex": object(),
            "nvmlDeviceGetUUID": "GPU-5d2b",
            "nvmlDeviceGetMemoryInfo": SimpleNamespace(free=free * 2**20, total=total * 2**20),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)

    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return plug_in


@pytest.mark.parametrize(
    ("free", "total", "shares"),
    [
        (81000, 81559, (0.1, 0.82)),
        (40000, 81559, (0.1, 0.37)),  # (40000 - 8156 - 2 * 614) / 81559
        (7168, 8192, (0.25, 0.47)),  # beside a desktop: (7168 - 2048 - 2 * 614) / 8192
    ],
)
def test_the_shares_follow_the_free_memory(card, free, total, shares):
    card(free=free, total=total)
    encoders, decoders, _ = started("0")
    assert (encoders["encoder"][1], decoders["decoder"][1]) == shares


def test_a_card_that_is_in_use_is_refused(card):
    card(free=9000)
    with pytest.raises(StartupError, match=r"8\.8 of 79\.6 GiB free"):
        started("0")
    assert started("0", gpu_memory_utilization=0.05)[1] == {"decoder": ("0", 0.05)}


def test_models_get_gpus_of_their_own_and_start_together():
    assert started("0123", {"tensor_parallel_size": 2}, {"encoders": 1})[:2] == [
        {"encoder of 0": ("2", 0.1), "encoder of 1": ("3", 0.1)},
        {"decoder of 0": ("0,1,2", 0.82), "decoder of 1": ("3", 0.82)},
    ]


def test_models_share_a_card_by_their_weights_or_are_told_what_it_lacks(card, tmp_path):
    def model(gibibytes, **options):
        (folder := tmp_path / str(gibibytes)).mkdir(exist_ok=True)
        (folder / "config.json").write_text("{}")
        index = {"metadata": {"total_size": gibibytes * 2**30}, "weight_map": {}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return {"model": str(folder), **options}

    card(free=81920, total=81920)
    # Of 80 GiB, 6.4 are reserved, 8 the encoder's, 1.8 three contexts' and 42 weights. Each engine
    # gets half of the other 21.8.
    assert started("0", model(40), model(2, encoders=1, encoder_device="cpu"))[1:3] == [
        {"decoder of 0": ("0", 0.636)},
        {"decoder of 1": ("0", 0.161)},
    ]
    assert started("0", model(40), model(2, gpu_memory_utilization=0.05))[2] == {
        "decoder of 1": ("0", 0.05)
    }
    with pytest.raises(StartupError, match=r"need 2 GPUs, and do not fit on 1: GPU 0 lacks 16\.8"):
        started("0", model(40), model(30))


def test_an_old_driver_is_named(card):
    card()
    nvidia.require_driver()
    card(driver="550.54.15", cuda=12040)
    with pytest.raises(StartupError, match=r"550\.54\.15, for CUDA 12\.4.*install driver 580"):
        nvidia.require_driver()


@pytest.mark.parametrize(
    ("visible", "device", "gpus"),
    [(None, "auto", ["0"]), ("3,1", "cuda", ["3", "1"]), ("", "auto", []), (None, "cpu", [])],
)
def test_which_gpus_serve_takes(card, monkeypatch, visible, device, gpus):
    card()
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert usable_gpus(ServeSettings(decoder_device=device)) == gpus


def test_a_hidden_or_broken_gpu_is_not_replaced_by_the_cpu(card, monkeypatch):
    def after_an_upgrade():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", after_an_upgrade)
    with pytest.raises(StartupError, match=r"driver is installed, but no GPU.*-device cpu"):
        usable_gpus(ServeSettings())
    card()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match="--decoder-device is cuda, but no GPU"):
        usable_gpus(ServeSettings(decoder_device="cuda"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        ("decoder --decoder-device cuda", {}, "--decoder-device is cuda"),
        ("decoder", {"CUDA_VISIBLE_DEVICES": "99"}, "CUDA_VISIBLE_DEVICES names a GPU"),
        ("encoder", {"CUDA_VISIBLE_DEVICES": "99"}, "CUDA_VISIBLE_DEVICES names a GPU"),
    ],
)
def test_a_service_whose_gpu_is_missing_does_not_start(tiny, arguments, variables, complaint):
    ports = flags(port=free_port(), metrics_port=free_port())
    env = users_environment({"CUDA_VISIBLE_DEVICES": ""} | variables)
    result = run_chiasm(*arguments.split(), tiny("smolvlm"), *ports, env=env)
    assert result.returncode == 1
    assert f"{complaint}, but no GPU can be used" in result.stderr
    assert "Traceback" not in result.stderr
