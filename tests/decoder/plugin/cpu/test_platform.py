"""When the operators act, where they go, and what they refuse."""

import inspect
import os
from types import SimpleNamespace

import pytest
from vllm import platforms
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from chiasm.decoder.plugin import entry_points
from chiasm.decoder.plugin.cpu import experts, refusals
from chiasm.decoder.plugin.cpu.attention_backend import Attention
from chiasm.decoder.plugin.cpu.operators import REPLACEMENTS
from chiasm.decoder.settings import DecoderSettings
from chiasm.runtime.errors import StartupError
from tests.support.engine_args import engine_args
from tests.support.quantized import write_quantized


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_they_act_only_when_asked_and_never_in_a_cpu_build(monkeypatch):
    monkeypatch.setitem(platforms.builtin_platform_plugins, "cuda", lambda: "a GPU")
    assert entry_points.platform().endswith("TorchCpuPlatform")
    del os.environ[entry_points.CPU_OPERATORS]
    assert entry_points.platform() is None
    os.environ[entry_points.CPU_OPERATORS] = "1"
    monkeypatch.setattr(platforms, "vllm_version_matches_substr", "0.36.0+cpu".__contains__)
    assert entry_points.platform() is None


def test_each_takes_the_parameters_of_what_it_replaces():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for owner, functions in REPLACEMENTS.items():
        for name, ours in functions.items():
            assert getattr(owner, name) is not ours
            assert parameters(ours) == parameters(getattr(owner, name)), name


@pytest.mark.parametrize(
    ("method", "flags", "complaint"),
    [
        ("awq", "", "awq quantisation"),
        ("fp8", "", "fp8 quantisation"),
        (None, "--quantization fp8", "fp8 quantisation"),
        (None, "--kv-cache-dtype fp8", "--kv-cache-dtype fp8"),
        (None, "--speculative-config.method ngram --speculative-config.num_speculative_tokens 2",
         "speculative decoding"),
    ],
)  # fmt: skip
def test_settings_that_are_refused(tiny, tmp_path, method, flags, complaint):
    model = tiny("smolvlm")
    if method:
        model = write_quantized("smolvlm", tmp_path / "model", method, lambda n: "gate_proj" in n)
    options = DecoderSettings(engine_args=flags, dtype="bfloat16")
    with pytest.raises((ValueError, StartupError), match=f"not .*support.* .*{complaint}"):
        engine_args(model, tmp_path, options).create_engine_config()


@pytest.mark.parametrize(
    ("feature", "complaint"),
    [
        ({"alibi_slopes": [0.5]}, "ALiBi"),
        ({"sinks": [0.5]}, "sinks"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
    ],
)
def test_attention_that_is_refused(feature, complaint):
    plain = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto", "sinks": None}
    Attention(1, 64, 1.0, 1, **plain)
    with pytest.raises(refusals.Unsupported, match=complaint):
        Attention(1, 64, 1.0, 1, **plain | feature)


@pytest.mark.parametrize(
    ("feature", "complaint"),
    [
        ({"has_bias": True}, "biases"),
        ({"swiglu_limit": 7}, "clamped"),
        ({"activation": SimpleNamespace(value="swigluoai")}, "swigluoai"),
    ],
)
def test_experts_that_are_refused(feature, complaint):
    plain = {"activation": SimpleNamespace(value="silu"), "has_bias": False, "swiglu_limit": None}
    with pytest.raises(refusals.Unsupported, match=complaint):
        experts.check(SimpleNamespace(moe_config=SimpleNamespace(**plain | feature)), None)


def test_other_layers_with_a_state_are_refused():
    with pytest.raises(refusals.Unsupported, match="MambaMixer2"):
        refusals.check_layers([object.__new__(MambaMixer2)])
