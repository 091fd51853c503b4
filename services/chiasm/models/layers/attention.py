"""Attention within each unit of a packed batch. No kernel builds a score matrix over the batch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from chiasm.models.layers.copies import to_device

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segments:
    """Where the units lie in a packed batch."""

    lengths: list[int]
    bounds: Tensor  # int32 [units + 1], on the device

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Segments":
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(list(lengths), to_device(bounds, device))


# Query, key and value are [patches, heads, head size]; then the queries' and the keys' segments.
Kernel: TypeAlias = Callable[[Tensor, Tensor, Tensor, Segments, Segments], Tensor]


def flash_attn(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    output: Tensor = flash_attn_varlen_func(
        query, key, value, q.bounds, k.bounds, max(q.lengths), max(k.lengths)
    )
    return output


def torch_varlen(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    output = varlen_attn(query, key, value, q.bounds, k.bounds, max(q.lengths), max(k.lengths))
    assert isinstance(output, Tensor)
    return output


def sdpa(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    units = zip(query.split(q.lengths), key.split(k.lengths), value.split(k.lengths), strict=True)
    outputs = [
        # Four dimensions, or torch falls back to the kernel that materialises the scores.
        functional.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in unit))[0]
        for unit in units
    ]
    if len(outputs) == 1:
        return outputs[0].transpose(0, 1)
    return torch.cat([output.transpose(0, 1) for output in outputs])


KERNELS: dict[str, Kernel] = {"flash-attn": flash_attn, "torch-varlen": torch_varlen, "sdpa": sdpa}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def choose_kernel(
    candidates: dict[str, Kernel], head_size: int, device: torch.device, dtype: torch.dtype
) -> str:
    """The first candidate that runs here and agrees with plain attention."""
    for name, kernel in candidates.items():
        try:
            error = _error_against_plain_attention(kernel, head_size, device, dtype)
        except Exception as failure:  # a kernel may be absent, or refuse the head size or dtype
            log.warning("not using the attention kernel %s: %r", name, failure)
            continue
        if error <= TOLERANCES[dtype]:
            return name
        log.warning("not using the attention kernel %s: it is off by %.3g", name, error)
    raise RuntimeError(f"no attention kernel works at head size {head_size} in {dtype}")


def _error_against_plain_attention(
    kernel: Kernel, head_size: int, device: torch.device, dtype: torch.dtype
) -> float:
    lengths = [37, 150, 4]
    generator = torch.Generator().manual_seed(0)
    # Views of one fused projection, as the towers pass them.
    fused = torch.randn(sum(lengths), 3, 2, head_size, generator=generator).to(dtype)
    expected = []
    for unit in fused.double().split(lengths):
        query, key, value = unit.permute(1, 2, 0, 3)
        weights = (query @ key.transpose(1, 2) * head_size**-0.5).softmax(-1)
        expected.append((weights @ value).transpose(0, 1))
    segments = Segments.of(lengths, device)
    query, key, value = fused.to(device).unbind(1)
    actual = kernel(query, key, value, segments, segments)
    return float((actual.cpu().double() - torch.cat(expected)).abs().max())
