"""Latent attention, as Kimi has it. On a CPU, vLLM reads such a prompt in one step."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def prefill(
    self: Any,
    q: Tensor,  # [tokens, heads, width], of several prompts; k and v likewise
    k: Tensor,
    v: Tensor,
    return_softmax_lse: bool,
    out: Tensor | None = None,
    output_scale: Tensor | None = None,
) -> Any:
    """Its memory is linear in the prompt. vLLM's own holds every score at once: gigabytes for a
    few thousand tokens."""
    starts = self._prefill_metadata.query_start_loc
    if return_softmax_lse:  # a prompt goes on from a prefiller's tokens, so little is left of it
        return self._ragged_sdpa(q, k, v, starts, starts, causal=True, return_softmax_lse=True)
    out = torch.empty_like(v) if out is None else out
    # torch's tiled kernel needs q, k and v of one width. Padding with zeros changes no product.
    width = max(q.shape[-1], v.shape[-1])
    for start, end in pairwise(starts.tolist()):
        padded = [functional.pad(x[start:end].float(), (0, width - x.shape[-1])) for x in (q, k, v)]
        query, key, value = (x.transpose(0, 1)[None] for x in padded)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=self.scale
        )
        out[start:end] = mixed[0].transpose(0, 1)[..., : v.shape[-1]]
    return out


def decode(
    out: Tensor,  # [sequences, heads, latent]
    query: Tensor,  # [sequences, heads, latent and rotary]
    kv_cache: Tensor,  # [blocks, tokens, latent and rotary]
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
) -> None:
    block_size = kv_cache.shape[1]
    for index, length in enumerate(seq_lens.tolist()):
        blocks = block_tables[index, : -(-length // block_size)]
        latents = kv_cache.index_select(0, blocks).flatten(0, 1)[:length].float()
        weights = (query[index].float() @ latents.T * scale).softmax(-1)
        out[index] = weights @ latents[:, : out.shape[-1]]
