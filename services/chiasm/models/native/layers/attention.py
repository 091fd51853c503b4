"""Attention within each unit of a packed batch. No kernel builds a score matrix over the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from chiasm.models.native.layers.copies import to_device
from chiasm.models.native.layers.trials import Trial, try_out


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


def vllm_flash_attn(
    version: int, query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments
) -> Tensor:
    """The builds of FlashAttention that come with vLLM."""
    from vllm import vllm_flash_attn as builds

    # On a card that it was not built for, a kernel may end the process.
    if not builds.is_fa_version_supported(version):
        raise RuntimeError(builds.fa_version_unsupported_reason(version))
    output: Tensor = builds.flash_attn_varlen_func(
        query,
        key,
        value,
        cu_seqlens_q=q.bounds,
        cu_seqlens_k=k.bounds,
        max_seqlen_q=max(q.lengths),
        max_seqlen_k=max(k.lengths),
        fa_version=version,
    )
    return output


def torch_varlen(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    output = varlen_attn(query, key, value, q.bounds, k.bounds, max(q.lengths), max(k.lengths))
    assert isinstance(output, Tensor)
    return output


def triton(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    from chiasm.models.native.layers.triton_attention import attend  # Triton may be missing

    return attend(query, key, value, q.bounds, k.bounds, max(q.lengths))


def sdpa(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    """Without cuDNN, which torch prefers on some cards. That takes about 65 ms to plan for each
    new length, and would look quick here after the trial of `cudnn` has made the plans."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return _unit_by_unit(query, key, value, q, k)


def cudnn(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _unit_by_unit(query, key, value, q, k)


def _unit_by_unit(query: Tensor, key: Tensor, value: Tensor, q: Segments, k: Segments) -> Tensor:
    units = zip(query.split(q.lengths), key.split(k.lengths), value.split(k.lengths), strict=True)
    outputs = [
        # Add a batch dimension: without one, torch uses the kernel that materialises the scores.
        functional.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in unit))[0]
        for unit in units
    ]
    if len(outputs) == 1:
        return outputs[0].transpose(0, 1)
    return torch.cat([output.transpose(0, 1) for output in outputs])


KERNELS: dict[str, Kernel] = {
    **{f"flash-attn-{version}": partial(vllm_flash_attn, version) for version in (4, 3, 2)},
    "flash-attn": flash_attn,
    "triton": triton,
    "torch-varlen": torch_varlen,
    "cudnn": cudnn,
    "sdpa": sdpa,
}


def check_kernel(kernel: Kernel, head_size: int, device: torch.device, dtype: torch.dtype) -> Trial:
    return try_out(partial(_error_against_plain_attention, kernel, head_size, device, dtype), dtype)


def _error_against_plain_attention(
    kernel: Kernel, head_size: int, device: torch.device, dtype: torch.dtype
) -> float:
    """The kernel's largest error in self-attention and in Aria's cross-attention, which has fewer
    queries than keys."""
    lengths = [37, 300, 4]
    generator = torch.Generator().manual_seed(0)
    # Views of one fused projection, as the towers pass them.
    fused = torch.randn(sum(lengths), 3, 2, head_size, generator=generator).to(device, dtype)
    queries, keys, values = fused.unbind(1)
    errors = []
    for counts in (lengths, [16, 32, 16]):
        asked, expected = queries[: sum(counts)], []
        for unit in zip(
            asked.split(counts), keys.split(lengths), values.split(lengths), strict=True
        ):
            query, key, value = (x.cpu().double().transpose(0, 1) for x in unit)
            weights = (query @ key.transpose(1, 2) * head_size**-0.5).softmax(-1)
            expected.append((weights @ value).transpose(0, 1))
        segments = Segments.of(counts, device), Segments.of(lengths, device)
        actual = kernel(asked, keys, values, *segments)
        errors.append((actual.cpu().double() - torch.cat(expected)).abs().max())
    return float(torch.stack(errors).max())
