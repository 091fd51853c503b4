"""Latent attention's prefill on a CPU, in memory that is linear in the prompt. vLLM's own holds
every score at once: gigabytes for a few thousand tokens."""

from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

_vllms_prefill = CPUSDPAMLAPrefillBackend.run_prefill_new_tokens


def install() -> None:
    CPUSDPAMLAPrefillBackend.run_prefill_new_tokens = _prefill


def _prefill(
    backend: Any,
    q: torch.Tensor,  # [tokens, heads, width], of several prompts; k and v likewise
    k: torch.Tensor,
    v: torch.Tensor,
    return_softmax_lse: bool,
    out: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
) -> Any:
    if return_softmax_lse or output_scale is not None:  # only chunked prefill asks for these
        return _vllms_prefill(backend, q, k, v, return_softmax_lse, out, output_scale)
    out = torch.empty_like(v) if out is None else out
    # torch's tiled kernel needs q, k and v of one width. Padding with zeros changes no product.
    width = max(q.shape[-1], v.shape[-1])
    for start, end in pairwise(backend._prefill_metadata.query_start_loc.tolist()):
        padded = [functional.pad(x[start:end].float(), (0, width - x.shape[-1])) for x in (q, k, v)]
        query, key, value = (x.transpose(0, 1)[None] for x in padded)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=backend.scale
        )
        out[start:end] = mixed[0].transpose(0, 1)[..., : v.shape[-1]]
    return out
