import pytest
import torch
from torch.profiler import profile

from chiasm.models.native.layers.attention import KERNELS, Segments, sdpa
from chiasm.models.native.layers.tuning import Bench, quickest, try_kernels

CPU = torch.device("cpu")


def choose_kernel(kernels, head_size, dtype):
    return quickest(try_kernels(kernels, Bench(CPU, dtype, head_size, ())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [64, 72])
def test_gpu_kernels_fall_back_with_a_log_line(head_size, dtype, caplog):
    caplog.set_level("INFO")
    assert choose_kernel(KERNELS, head_size, dtype) == "sdpa"
    assert "not using the attention kernel flash-attn" in caplog.text
    assert "not using the attention kernel torch-varlen" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_attends_across_units_is_refused(dtype, caplog):
    def leaky(query, key, value, *_):
        return sdpa(query, key, value, *(Segments.of([len(x)], CPU) for x in (query, key)))

    assert choose_kernel({"leaky": leaky, "sdpa": sdpa}, 72, dtype) == "sdpa"
    assert "leaky: it is off by" in caplog.text


def test_a_kernel_that_returns_nan_is_refused():
    assert not choose_kernel({"nan": lambda query, *_: query * torch.nan}, 72, torch.float32)


def test_no_score_matrix_is_allocated():
    length, heads = 4096, 2
    query, key, value = torch.randn(2 * length, 3, heads, 72).unbind(1)
    segments = Segments.of([length, length], CPU)
    with profile(profile_memory=True) as recording:
        sdpa(query, key, value, segments, segments)
    largest = max(event.cpu_memory_usage for event in recording.events())
    assert query.nbytes / 2 <= largest < length * length * 4 / 4


def test_sdpa_never_runs_cudnn_whose_plans_another_trial_has_paid_for(monkeypatch):
    allowed = []

    def attend(query, key, value):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    for name in ("cudnn", "sdpa"):
        KERNELS[name](*torch.zeros(3, 5, 2, 72), *[Segments.of([5], CPU)] * 2)
    assert allowed == [True, False]


@pytest.mark.parametrize(
    ("head_size", "dtype"), [(32, torch.float16), (88, torch.bfloat16), (72, torch.float32)]
)
def test_our_kernel_refuses_what_it_would_get_wrong(head_size, dtype):
    (trial,) = try_kernels({"triton": KERNELS["triton"]}, Bench(CPU, dtype, head_size)).values()
    assert "half precision, and heads of 64 to 80" in trial.problem
