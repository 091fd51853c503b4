"""Only the arithmetic: none of this has met a GPU."""

import pytest

from chiasm.errors import StartupError
from chiasm.launcher import children
from chiasm.launcher.settings import ServeSettings


def started(gpus, **options):
    """Each wave's GPU services, with the GPUs that each sees and its share of them."""
    shares = ("CHIASM_ENCODER_GPU_MEMORY_FRACTION", "CHIASM_GPU_MEMORY_UTILIZATION")
    return [
        {
            child.name: (child.environment["CUDA_VISIBLE_DEVICES"], float(child.environment[share]))
            for child in wave
            for share in shares
            if share in child.environment
        }
        for wave in children.services(ServeSettings(**options), list(gpus))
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
    [({"tensor_parallel_size": 2}, "needs 2 GPUs"), ({"encoders": 10}, "no room")],
)
def test_what_cannot_fit_is_refused(options, complaint):
    with pytest.raises(StartupError, match=complaint):
        started("0", **options)
