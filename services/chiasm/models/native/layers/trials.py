"""A fast path's trial against the plain one, which it must pass before a tower uses it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

# The largest error allowed in values of about 1: a few roundings in the dtype.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Trial:
    error: float | None  # None if it did not run
    problem: str = ""  # why it must not be used
    seconds: float | None = None  # for a batch, if it was timed


def try_out(measure_error: Callable[[], float], dtype: torch.dtype) -> Trial:
    try:
        error = measure_error()
    except Exception as failure:  # it may be absent, or refuse the device, a size or the dtype
        reason = str(failure).strip().partition("\n")[0][:200]
        return Trial(None, f"{type(failure).__name__}: {reason}")
    return Trial(error, "" if error <= TOLERANCES[dtype] else f"it is off by {error:.3g}")
