"""The towers' GPU path, as far as a CPU can take it. No test here runs on a card."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from chiasm.encoder import kernels
from chiasm.encoder.main import full_batch
from chiasm.encoder.settings import EncoderOptions
from chiasm.models.native.layers import fused, steps, triton_attention
from chiasm.models.native.layers.attention import KERNELS, Segments, sdpa
from chiasm.models.native.layers.tuning import Bench, quickest, try_kernels, try_steps
from tests.support.towers import family_of

pytestmark = pytest.mark.models

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[3]
POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}
POINTERS[torch.int32] = "*i32"


def test_the_gpu_check_passes_under_the_interpreter_without_our_other_dependencies(tmp_path):
    absent = "pydantic blake3 num2words grpc redis prometheus_client psutil av vllm torchvision"
    blocker = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    script = tmp_path / "python3"  # the Makefile sets PYTHONPATH itself
    script.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}:$PYTHONPATH exec {sys.executable} "$@"')
    script.chmod(0o755)
    arguments = [f"PATH={tmp_path}:{os.environ['PATH']}", f"ARGS=--json {tmp_path}/results.json"]
    subprocess.run(["make", "gpu-check", *arguments], cwd=ROOT, check=True)
    checks = {c["name"]: c for c in json.loads((tmp_path / "results.json").read_text())["checks"]}
    towers = ["SmolVLM2", "Kimi", "Qwen3-VL", "Qwen3.5", "Aria"]
    each_dtype = [
        f"{name}, {d}" for name in [*towers, *vars(steps.PLAIN)] for d in ("bf16", "fp16")
    ]
    for name in [*each_dtype, "triton, fp16", "streams", "out of memory"]:
        assert checks[name]["result"] == "pass"
        assert checks[name]["limit"] <= 0.1
    assert "import of vllm halted" in checks["flash-attn-3, bf16"]["detail"]


def launches(monkeypatch, num_patches, dtype):
    """Each kernel with the arguments that a real tower would start it with."""
    recorded = []

    class Recorder:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *tensors, **fixed: recorded.append((self.kernel, tensors, fixed))

    with monkeypatch.context() as patch:
        for name in ("rotate_kernel", "add_and_norm_kernel"):
            patch.setattr(fused, name, Recorder(getattr(fused, name)))
        attention = Recorder(triton_attention.attention_kernel)
        patch.setattr(triton_attention, "attention_kernel", attention)
        x, angles = torch.zeros(num_patches, 1152, dtype=dtype), torch.zeros(num_patches, 36)
        for switch in (True, False):
            qkv = torch.zeros(num_patches, 3, 16, 72, dtype=dtype)
            fused.rotate(qkv[:, :2], steps.Rotary(angles, angles, switch))
            fused.add_and_norm(x, x if switch else None, steps.LayerNorm(x[0], x[0], 1e-5))
        KERNELS["triton"](*qkv.unbind(1), *[Segments.of([num_patches - 1, 1], CPU)] * 2)
    return [(k, [POINTERS[t.dtype] for t in tensors], fixed) for k, tensors, fixed in recorded]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernels_compile_for_real_cards(monkeypatch, tmp_path, capability, dtype):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    started = launches(monkeypatch, 5, dtype)
    assert len(started) == 5
    for kernel, pointers, fixed in started:
        signature = dict(zip(kernel.arg_names, pointers + ["constexpr"] * len(fixed), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        source = ASTSource(kernel, signature, fixed, aligned)
        built = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in built.asm["ptx"]
        assert built.asm["cubin"].startswith(b"\x7fELF")


def test_an_image_of_another_size_compiles_nothing(monkeypatch):
    first, *others = (launches(monkeypatch, size, torch.bfloat16) for size in (4, 37, 1024))
    assert others == [first, first]


def test_a_fused_step_that_fails_or_is_wrong_falls_back_with_a_log_line(monkeypatch, caplog):
    def backwards(query_and_key, rotary):
        return steps.rotate(query_and_key, replace(rotary, sin=-rotary.sin))

    # Outside the interpreter, a Triton kernel cannot start on a CPU.
    monkeypatch.setattr(fused, "FUSED", replace(fused.FUSED, rotate=backwards))
    chosen, _ = try_steps(Bench(CPU, torch.bfloat16, 72))
    assert chosen == replace(steps.PLAIN, linear_gelu=fused.linear_gelu)
    assert "not fusing the step rotate: it is off by" in caplog.text
    assert "not fusing the step add_and_norm: " in caplog.text


def test_the_quickest_right_kernel_is_taken(monkeypatch):
    """The clock is scripted. One kernel is quick except on a length that it has not seen."""
    now, seen = [0], set()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def costing(price, kernel=sdpa):
        def priced(query, *others):
            now[0] += price(len(query))
            return kernel(query, *others)

        return priced

    def compiling(length):
        is_new = length not in seen
        seen.add(length)
        return 100 if is_new else 1

    def leaky(query, key, value, *_):
        return sdpa(query, key, value, *(Segments.of([len(x)], CPU) for x in (query, key)))

    candidates = {
        "absent": KERNELS["flash-attn"],
        "leaky": costing(lambda _: 0.1, leaky),
        "slow": costing(lambda _: 3),
        "quick": costing(lambda _: 2),
        "compiling": costing(compiling),
    }
    varied, fixed = [[8], [9], [10]], [[20]] * 3
    assert quickest(try_kernels(candidates, Bench(CPU, torch.float32, 64, varied))) == "quick"
    assert quickest(try_kernels(candidates, Bench(CPU, torch.float32, 64, fixed))) == "compiling"


def test_vllms_flash_attention_is_called_as_vllm_defines_it(monkeypatch, request):
    """Its Python side is real. The compiled operator is missing here, so torch stands in."""
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn._vllm_fa3_C", sys)
    # An earlier try at importing it has left this module believing that the operator is missing.
    sys.modules.pop("vllm.vllm_flash_attn.flash_attn_interface", None)
    from vllm import vllm_flash_attn

    for name in (vllm_flash_attn.__name__, vllm_flash_attn.flash_attn_interface.__name__):
        request.addfinalizer(partial(sys.modules.pop, name))
    request.addfinalizer(partial(delattr, sys.modules["vllm"], "vllm_flash_attn"))

    def operator(query, key, value, *others):
        bounds = (Segments(b.diff().tolist(), b) for b in others[4:6])
        return sdpa(query, key, value, *bounds), None, None, None

    bench, only = Bench(CPU, torch.bfloat16, 72), {"3": KERNELS["flash-attn-3"]}
    assert "compute capability 9" in try_kernels(only, bench)["3"].problem
    monkeypatch.setattr(vllm_flash_attn, "is_fa_version_supported", lambda version: version == 3)
    monkeypatch.setitem(vars(torch.ops._vllm_fa3_C), "fwd", operator)
    assert try_kernels(only, bench)["3"].problem == ""


def test_a_kernel_that_was_asked_for_and_cannot_run_is_replaced_with_a_warning(tiny, caplog):
    options = EncoderOptions(attention_kernel="cudnn")
    assert (
        kernels.pick_kernels(family_of(tiny("aria")), options, CPU, torch.float32).attention
        == "sdpa"
    )
    assert "--attention-kernel cudnn cannot be used" in caplog.text


@pytest.mark.parametrize("name", ["kimi-vl", "kimi-k2.5", "aria", "smolvlm", "qwen3.5"])
def test_the_warm_up_fills_a_batch(tiny, name):
    family = family_of(tiny(name))
    sizes = [unit.num_patches(family.vision.patch_size) for unit in full_batch(family, 32768)]
    assert sum(sizes) > 0.85 * 32768
    assert sum(sizes) <= 32768 or len(sizes) == 1
