from contextlib import closing

import pytest
import torch

from chiasm.decoder.staging.shared_memory import SharedTensor, map_shared
from chiasm.runtime.errors import RequestError
from chiasm.wire.types import TensorSpec


def shared(values, name="unit"):
    spec = TensorSpec(*values.shape, str(values.dtype).removeprefix("torch."))
    tensor = SharedTensor(name, spec)
    tensor.append(values.view(torch.uint8).numpy().tobytes())
    return closing(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_is_found_and_the_extremes_pass(dtype, bad):
    values = torch.full((600, 1024), torch.finfo(dtype).max, dtype=dtype)  # over one read's worth
    values[1] = torch.finfo(dtype).min
    with shared(values) as tensor:
        tensor.check_finite()
    values[-1, -1] = bad
    with shared(values) as tensor, pytest.raises(RequestError, match="not finite"):
        tensor.check_finite()


def test_a_path_that_has_come_to_name_another_unit_is_not_mapped():
    with shared(torch.ones(2, 2), "first") as first:
        assert map_shared(first.path, "first")[:4] == b"\0\0\x80\x3f"
    with shared(torch.zeros(2, 2), "second") as second:
        assert second.path == first.path
        with pytest.raises(RuntimeError, match="does not hold"):
            map_shared(first.path, "first")
