"""The model runner's bookkeeping: a step's tokens, positions and places in the KV cache.

The runner keeps a row of state for each request. `idx_mapping` has the rows of the requests in this
step, and `query_start_loc` has where each one's tokens begin. The loops use numpy's views of the
tensors, which are ten times quicker to index.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's row, and where its tokens begin and end in the step."""
    bounds = pairwise(query_start_loc.tolist())
    for row, (start, end) in zip(idx_mapping.tolist(), bounds, strict=False):
        yield row, start, end


def gather_block_table(
    block_table: Tensor,
    output: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    num_reqs_padded: int,
) -> None:
    table, gathered, counts = block_table.numpy(), output.numpy(), num_blocks.numpy()
    gathered[:num_reqs_padded] = 0
    for index, row in enumerate(idx_mapping.tolist()):
        gathered[index, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    """Gives each token its place in the KV cache."""
    table, slots = block_table.numpy(), slot_mapping.numpy()
    slots[:] = pad_slot_id
    if mapping_enabled:
        for row, start, end in _requests(idx_mapping, query_start_loc):
            blocks, offsets = np.divmod(positions.numpy()[start:end], block_size)
            slots[start:end] = table[row, blocks].astype(np.int64) * block_size + offsets


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,  # [lookahead, rows]
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copies this step's part of each prompt, and the tokens that come after it."""
    inputs, upcoming = input_ids.numpy(), next_prefill_tokens.numpy()
    for row, start, end in _requests(idx_mapping, query_start_loc):
        done, length = num_computed_tokens.numpy()[row], prefill_len.numpy()[row]
        if done < length:
            tokens, after = all_token_ids.numpy()[row], done + end - start
            inputs[start:end] = tokens[done:after]
            ahead = tokens[after:length][: len(upcoming)]
            upcoming[:, row] = np.pad(ahead, (0, len(upcoming) - len(ahead)))


def prepare_positions(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    done, positions, lengths = num_computed_tokens.numpy(), pos.numpy(), seq_lens.numpy()
    lengths[:] = 0
    for index, (row, start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        lengths[index] = done[row] + end - start
        positions[start:end] = np.arange(done[row], lengths[index])


def prepare_mrope_positions(
    positions: Tensor,  # [axes, tokens]
    prefill_positions: Tensor,  # [rows * axes, context]
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """A prompt's positions are known. An answer's are plain ones, shifted by `prefill_delta`."""
    output, of_prompts = positions.numpy(), prefill_positions.unflatten(0, (-1, len(positions)))
    for row, start, end in _requests(idx_mapping, query_start_loc):
        done = num_computed_tokens.numpy()[row]
        if done < prefill_lens.numpy()[row]:
            output[:, start:end] = of_prompts.numpy()[row, :, done : done + end - start]
        else:
            output[:, start:end] = np.arange(done, done + end - start) + prefill_delta.numpy()[row]


def insert_sampled_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feeds each answer its last token, and returns the places whose logits are wanted. There are
    no drafts: vLLM refuses speculation for this runner."""
    last = query_start_loc[1 : len(idx_mapping) + 1].long() - 1
    answering = seq_lens[: len(idx_mapping)] > prefill_len[idx_mapping]
    sampled = last_sampled_tokens.flatten()[idx_mapping[answering]]
    input_ids[last[answering]] = sampled.to(input_ids.dtype)
    return last


def following_tokens(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token after each of the step's, for a prompt's log-probabilities."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for row, start, end in _requests(idx_mapping, query_start_loc):
        known = all_token_ids[row, int(num_computed_tokens[row]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


def record_step(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Appends the sampled tokens to their requests, and counts what was computed."""
    lengths = total_len.numpy()
    steps = [0] * len(idx_mapping) if query_start_loc is None else query_start_loc.diff().tolist()
    for index, row in enumerate(idx_mapping.tolist()):
        if row < 0:  # it ended while its step was in a later pipeline stage
            continue
        for token in sampled_tokens.numpy()[index, : num_sampled.numpy()[index]]:
            last_sampled_tokens.numpy()[row] = all_token_ids.numpy()[row, lengths[row]] = token
            lengths[row] += 1
            if output_bin_counts is not None:
                output_bin_counts.numpy()[row, token] += 1
        num_computed_tokens.numpy()[row] += steps[index] - num_rejected.numpy()[index]
