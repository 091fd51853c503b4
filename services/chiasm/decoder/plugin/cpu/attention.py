"""Attention over a paged KV cache, which is [blocks, heads, tokens, key and value]."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

QUERIES_AT_ONCE = 512  # bounds a prompt's mask
KEYS_AT_ONCE = 4096  # bounds the copy that generating sequences share, padding included

Ranges = Sequence[tuple[int, int]]  # each from its first position to its last


class Layer(NamedTuple):
    scale: float
    window: int = 0  # a token sees this many, itself included; 0 for all
    soft_cap: float = 0
    sees_whole_images: bool = True


@dataclass(frozen=True)
class _Prompt:
    """A sequence with several tokens in the step."""

    start: int  # of its tokens in the step
    positions: range  # of those tokens
    oldest: int  # the position of its first key
    rows: Tensor  # of the cache: [1, heads, keys]
    images: Ranges


@dataclass(frozen=True)
class _Answers:
    """Sequences with one token in the step, which are computed together."""

    tokens: Tensor | None  # None if they are the whole step, in its order
    rows: Tensor  # [sequences, heads, keys]
    mask: Tensor | None  # added to the scores, to hide the padding of the shorter ones


class Step:
    """One step's sequences. Layers with the same window share the plan of where their keys are."""

    def __init__(
        self,
        starts: list[int],  # of each sequence's tokens in the step, and the end of the last
        lengths: list[int],  # with those tokens
        block_table: Tensor,
        slot_mapping: Tensor,  # each token's place in the cache, or -1 for none
        images: dict[int, Ranges],  # by sequence; their tokens attend both ways
        *,
        is_causal: bool = True,
    ) -> None:
        self.is_causal = is_causal
        self._starts, self._lengths = starts, lengths
        self._block_table, self._slots, self._images = block_table, slot_mapping, images
        self._plans: dict[object, tuple[list[_Prompt], list[_Answers]]] = {}
        self._places: dict[object, tuple[Tensor | None, Tensor]] = {}

    def store(self, keys: Tensor, values: Tensor, cache: Tensor) -> None:
        if (kind := (cache.shape, cache.stride())) not in self._places:
            real = self._slots >= 0
            kept = None if real.sum() == len(keys) else real.nonzero().flatten()
            slots, size = self._slots[real, None], cache.shape[2]
            self._places[kind] = kept, _rows(cache, slots // size, slots % size).flatten()
        kept, rows = self._places[kind]
        entries = torch.cat([keys, values], -1)
        entries = entries if kept is None else entries[kept]
        _as_table(cache).index_copy_(0, rows, entries.flatten(0, 1))

    def attend(self, layer: Layer, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        """`queries` and `out` are [tokens, heads, width]. The step's own keys must be stored."""
        if (kind := (layer.window, cache.shape, cache.stride())) not in self._plans:
            self._plans[kind] = self._plan(layer.window, cache, len(queries))
        prompts, answers = self._plans[kind]
        for prompt in prompts:
            _attend_prompt(layer, prompt, queries, _read(cache, prompt.rows), out)
        for group in answers:
            # The heads that share keys go in as one head's queries.
            own = queries if group.tokens is None else queries.index_select(0, group.tokens)
            grouped = own.view(own.shape[0], cache.shape[1], -1, own.shape[2])
            mixed = _mix(layer, grouped, _read(cache, group.rows), group.mask).flatten(1, 2)
            if group.tokens is None:
                out.copy_(mixed)
            else:
                out.index_copy_(0, group.tokens, mixed)

    def attend_both_ways(
        self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor
    ) -> None:
        """For a model such as BERT, which reads each prompt in one step and has no cache."""
        for start, end in pairwise(self._starts):
            entries = torch.cat([keys[start:end], values[start:end]], -1).transpose(0, 1)[None]
            for first in range(start, end, QUERIES_AT_ONCE):
                last, mask = min(end, first + QUERIES_AT_ONCE), None
                if layer.window:
                    apart = (torch.arange(first, last)[:, None] - torch.arange(start, end)).abs()
                    mask = torch.where(apart < layer.window, 0, -torch.inf).to(queries.dtype)
                mixed = _mix(layer, queries[first:last].transpose(0, 1)[None], entries, mask)
                out[first:last] = mixed[0].transpose(0, 1)

    def _plan(
        self, window: int, cache: Tensor, num_tokens: int
    ) -> tuple[list[_Prompt], list[_Answers]]:
        prompts, single = [], []
        for index, length in enumerate(self._lengths):
            start, end = self._starts[index : index + 2]
            positions = range(length - (end - start), length)
            oldest = max(0, positions.start + 1 - window) if window else 0  # earlier ones are freed
            if len(positions) > 1:
                rows = _rows(cache, self._block_table[[index]], torch.arange(oldest, length)[None])
                prompts.append(_Prompt(start, positions, oldest, rows, self._images.get(index, ())))
            elif positions:
                single.append((length - oldest, index, start, oldest))
        if single and max(single)[0] * len(single) <= KEYS_AT_ONCE:
            group = self._group(torch.tensor(single), max(single)[0], cache)
            is_whole = len(single) == num_tokens
            return prompts, [replace(group, tokens=None) if is_whole else group]
        single.sort(reverse=True)
        answers = []
        while single:
            most_keys = single[0][0]
            size = max(1, KEYS_AT_ONCE // most_keys)
            answers.append(self._group(torch.tensor(single[:size]), most_keys, cache))
            del single[:size]
        return prompts, answers

    def _group(self, sequences: Tensor, most_keys: int, cache: Tensor) -> _Answers:
        num_keys, indices, tokens, oldest = sequences.T.contiguous()
        real = torch.arange(most_keys) < num_keys[:, None]
        # Padding repeats a sequence's first key. A mask would not hide a stale NaN.
        positions = oldest[:, None] + torch.arange(most_keys) * real
        mask = None if real.all() else real[:, None, None].to(cache.dtype).log()
        return _Answers(tokens, _rows(cache, self._block_table[indices], positions), mask)


def _row_step(strides: Sequence[int]) -> int:
    """Every entry starts at a multiple of this. A hybrid model's blocks are padded."""
    return math.gcd(*strides[:3])


def _rows(cache: Tensor, block_table: Tensor, positions: Tensor) -> Tensor:
    """Where `_read` finds these positions, [sequences, keys], for each head."""
    _, num_heads, block_size, _ = cache.shape
    step = _row_step(cache.stride())
    per_block, per_head, per_token = (stride // step for stride in cache.stride()[:3])
    blocks = block_table.gather(1, positions // block_size).long()
    rows = blocks * per_block + positions % block_size * per_token
    return rows[:, None] + torch.arange(num_heads)[:, None] * per_head


def _read(cache: Tensor, rows: Tensor) -> Tensor:
    return torch.embedding(_as_table(cache), rows)


def _as_table(cache: Tensor) -> Tensor:
    """Entries are copied as rows of a table, which is several times quicker than indexing."""
    return cache.as_strided(*_table_layout(cache.shape, cache.stride()))


@functools.lru_cache(64)
def _table_layout(
    shape: Sequence[int], strides: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    step = _row_step(strides)
    last = sum((shape[axis] - 1) * strides[axis] for axis in range(3))
    return (last // step + 1, shape[3]), (step, 1)


def _attend_prompt(
    layer: Layer, prompt: _Prompt, queries: Tensor, entries: Tensor, out: Tensor
) -> None:
    images = prompt.images if layer.sees_whole_images else ()
    if prompt.positions.start == 0 and not (images or layer.window or layer.soft_cap):
        # A whole prompt needs no mask, and torch then skips the half that it would hide.
        tokens = slice(prompt.start, prompt.start + len(prompt.positions))
        keys, values = entries.tensor_split([queries.shape[-1]], dim=-1)
        mixed = functional.scaled_dot_product_attention(
            queries[tokens].transpose(0, 1)[None],
            keys,
            values,
            is_causal=True,
            scale=layer.scale,
            enable_gqa=True,
        )
        out[tokens] = mixed[0].transpose(0, 1)
        return
    for first in range(0, len(prompt.positions), QUERIES_AT_ONCE):
        positions = prompt.positions[first : first + QUERIES_AT_ONCE]
        tokens = slice(prompt.start + first, prompt.start + first + len(positions))
        seen = range(prompt.oldest, prompt.positions.stop if images else positions.stop)
        visible = _visible(positions, seen, layer.window, images)
        mask = torch.where(visible, 0, -torch.inf).to(queries.dtype)
        mixed = _mix(layer, queries[tokens].transpose(0, 1)[None], entries[:, :, : len(seen)], mask)
        out[tokens] = mixed[0].transpose(0, 1)


def _visible(queries: range, keys: range, window: int, images: Ranges) -> Tensor:
    query = torch.arange(queries.start, queries.stop)[:, None]
    key = torch.arange(keys.start, keys.stop)
    visible = key <= query
    for first, last in images:
        if first < queries.stop and last >= queries.start:
            visible |= (first <= query) & (query <= last) & (first <= key) & (key <= last)
    return visible & (key > query - window) if window else visible


def _mix(layer: Layer, queries: Tensor, entries: Tensor, mask: Tensor | None) -> Tensor:
    """Attention for [sequences, heads, queries, width]. `entries` may have fewer heads."""
    keys, values = entries.tensor_split([queries.shape[-1]], dim=-1)
    if not layer.soft_cap:
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=layer.scale, enable_gqa=True
        )
    group = queries.shape[1] // keys.shape[1]
    scores = queries.float() @ keys.float().repeat_interleave(group, 1).mT * layer.scale
    scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return (weights @ values.float().repeat_interleave(group, 1)).to(queries.dtype)
