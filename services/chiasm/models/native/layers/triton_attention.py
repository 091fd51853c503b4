"""FlashAttention's algorithm in Triton, for packed units with heads of 64 to 80 values.

Triton's blocks are powers of two, so a head of 72 would be padded to 128. Here it is a block of 64
and a tail of 16. The kernel reads the units' bounds, so an image of a new size compiles nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

MAIN, TAIL = tl.constexpr(64), tl.constexpr(16)
# Queries in a program, and keys in a step. These were the quickest of eight shapes on an H200.
QUERIES, KEYS = tl.constexpr(128), tl.constexpr(64)


@triton.jit
def _load_head(rows: tl.tensor, inside: tl.tensor, head_size: tl.constexpr) -> tl.tuple:
    """The main block and the tail of each row. Rows that are not inside are zeros."""
    main, tail = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, TAIL)[None, :]
    return tl.load(rows + main, inside, 0.0), tl.load(rows + tail, inside & (tail < head_size), 0.0)


@triton.jit
def _attend_to_block(
    state: tl.tuple,
    query: tl.tuple,
    key_rows: tl.tensor,
    value_rows: tl.tensor,
    num_keys: tl.tensor,
    head_size: tl.constexpr,
    scale: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax. The state is each query's weighted sum of values (main and
    tail), its highest score, and its sum of weights, which are relative to that score."""
    output, output_tail, highest, total = state
    inside = tl.arange(0, KEYS) < num_keys
    key, key_tail = _load_head(key_rows, inside[:, None], head_size)
    value, value_tail = _load_head(value_rows, inside[:, None], head_size)
    scores = tl.dot(query[0], tl.trans(key))
    if head_size > MAIN:
        scores = tl.dot(query[1], tl.trans(key_tail), scores)
    scores = tl.where(inside[None, :], scores, -float("inf"))
    new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_highest[:, None]), tl.exp2(highest - new_highest)
    total = total * decay + tl.sum(weights, 1)
    weights = weights.to(value.dtype)
    output = tl.dot(weights, value, output * decay[:, None])
    if head_size > MAIN:
        output_tail = tl.dot(weights, value_tail, output_tail * decay[:, None])
    return output, output_tail, new_highest, total


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    query_stride: tl.constexpr,
    key_stride: tl.constexpr,
    value_stride: tl.constexpr,
    output_stride: tl.constexpr,
    head_size: tl.constexpr,
    scale: tl.constexpr,
) -> None:
    head, unit = tl.program_id(1) * head_size, tl.program_id(2)
    first_query = tl.load(query_bounds + unit) + tl.program_id(0) * QUERIES
    end_query = tl.load(query_bounds + unit + 1)
    if first_query >= end_query:  # the grid is as long as the longest unit
        return
    rows = first_query + tl.arange(0, QUERIES)[:, None]
    inside = rows < end_query
    query = _load_head(queries + rows.to(tl.int64) * query_stride + head, inside, head_size)
    state = (
        tl.zeros((QUERIES, MAIN), tl.float32),
        tl.zeros((QUERIES, TAIL), tl.float32),
        tl.full((QUERIES,), -float("inf"), tl.float32),
        tl.zeros((QUERIES,), tl.float32),
    )
    first_key = tl.load(key_bounds + unit)
    num_keys = tl.load(key_bounds + unit + 1) - first_key
    keys += first_key.to(tl.int64) * key_stride + head
    values += first_key.to(tl.int64) * value_stride + head
    block = tl.arange(0, KEYS)[:, None]
    # Whole blocks come first, since the compiler drops their masks.
    for _ in range(num_keys // KEYS):
        key_rows, value_rows = keys + block * key_stride, values + block * value_stride
        state = _attend_to_block(state, query, key_rows, value_rows, KEYS, head_size, scale)
        keys += KEYS * key_stride
        values += KEYS * value_stride
    left = num_keys % KEYS
    if left > 0:
        key_rows, value_rows = keys + block * key_stride, values + block * value_stride
        state = _attend_to_block(state, query, key_rows, value_rows, left, head_size, scale)

    output, output_tail, _highest, total = state
    places = outputs + rows.to(tl.int64) * output_stride + head
    main, tail = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, TAIL)[None, :]
    tl.store(places + main, output / total[:, None], inside)
    tl.store(places + tail, output_tail / total[:, None], inside & (tail < head_size))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
) -> Tensor:
    """Takes [patches, heads, head size], and the most queries that a unit has."""
    _, heads, head_size = query.shape
    if query.dtype == torch.float32 or not 0 <= head_size - MAIN.value <= TAIL.value:
        raise ValueError("it takes half precision, and heads of 64 to 80 values")
    assert all(x.stride()[1:] == (head_size, 1) for x in (query, key, value))
    output = query.new_empty(query.shape)
    attention_kernel[(math.ceil(longest / QUERIES.value), heads, len(query_bounds) - 1)](
        query,
        key,
        value,
        output,
        query_bounds,
        key_bounds,
        query_stride=query.stride(0),
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        output_stride=output.stride(0),
        head_size=head_size,
        scale=math.log2(math.e) / math.sqrt(head_size),  # for exp2, which is quicker than exp
    )
    return output
