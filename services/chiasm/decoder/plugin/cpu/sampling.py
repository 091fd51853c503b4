"""The sampler's operators. `expanded_idx_mapping` has each row of logits' row of settings."""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draws a token for each row. As on a GPU, the noise depends only on the request's seed and the
    position, so neither the batch nor a preemption changes a seeded answer."""
    chosen = []
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        scores = logits[index].float().numpy()
        if row >= 0 and (heat := float(temperature[row])):
            random = np.random.default_rng([int(seeds[row]) % 2**64, int(positions[index])])
            noise = -np.log(random.standard_exponential(len(scores)))
            scores = (scores / heat if apply_temperature else scores) + noise
        chosen.append(int(scores.argmax()))
    return torch.tensor(chosen, dtype=torch.int64)


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Applies each request's allowed tokens, its biases and its `min_tokens`, in that order."""
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        scores = logits[index]
        if len(allowed := allowed_token_ids[row, : num_allowed_token_ids[row]]):
            kept = scores[allowed]
            scores.fill_(-torch.inf)
            scores[allowed] = kept
        count = num_logit_bias[row]
        scores[logit_bias_token_ids[row, :count]] += logit_bias[row, :count]
        if positions[index] + 1 < min_lens[row]:
            stops = stop_token_ids[row, : num_stop_token_ids[row]]
            kept = scores[stops]
            scores[stops] = -torch.inf
            if check_all_masked_rows and restore_when_all_masked[row] and scores.isneginf().all():
                scores[stops] = kept  # a grammar allows nothing but the end
