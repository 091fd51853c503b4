"""Paged and latent attention, against a sum over keys that is written out for each query."""

import random
from itertools import accumulate, pairwise, product
from types import SimpleNamespace

import pytest
import torch

from chiasm.decoder.plugin.cpu import attention, latent_attention
from chiasm.decoder.plugin.cpu.attention import Layer, Step

HEADS, KV_HEADS, WIDTH, BLOCK = 4, 2, 8, 4
# Tokens that are cached, and tokens in the step.
SEQUENCES = [(0, 1), (30, 1), (9, 1), (9, 1), (2, 1), (0, 13), (7, 14), (21, 2)]
IMAGES = {5: [(2, 7)], 6: [(0, 3), (9, 14), (15, 20)]}


def plain(query, keys, values, scale, soft_cap=0):
    scores = torch.stack([(query.double() * key.double()).sum() * scale for key in keys])
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    return scores.softmax(0) @ values.double()


def may_see(position, other, window, images):
    same_image = any(a <= position <= b and a <= other <= b for a, b in images)
    return (other <= position or same_image) and not (window and position - other >= window)


@pytest.mark.parametrize("padding", [0, 6], ids=["dense", "padded blocks"])
@pytest.mark.parametrize(
    ("layer", "dtype", "tolerance"),
    [
        (Layer(0.3), torch.float32, 1e-5),
        (Layer(0.3, sees_whole_images=False), torch.float32, 1e-5),
        (Layer(0.3, window=6), torch.float32, 1e-5),
        (Layer(0.9, window=10, soft_cap=2), torch.float32, 1e-5),
        (Layer(0.3), torch.bfloat16, 3e-2),
        (Layer(0.3, soft_cap=2), torch.float16, 4e-3),
    ],
)
def test_a_mixed_step(layer, dtype, tolerance, padding, monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(attention, "KEYS_AT_ONCE", 40)
    torch.manual_seed(0)
    # Whatever was not stored is NaN, so reading it shows even behind a mask.
    size = KV_HEADS * BLOCK * 2 * WIDTH
    pages = torch.full((8 * len(SEQUENCES), size + padding), torch.nan, dtype=dtype)
    cache = pages[:, :size].unflatten(1, (KV_HEADS, BLOCK, 2 * WIDTH))
    table = torch.tensor(random.Random(0).sample(range(len(cache)), len(cache))).view(-1, 8).int()
    lengths = [old + new for old, new in SEQUENCES]
    queries = [torch.randn(n, HEADS, WIDTH).to(dtype) for n in lengths]
    keys, values = ([torch.randn(n, KV_HEADS, WIDTH).to(dtype) for n in lengths] for _ in "kv")

    def step(parts):
        """Stores these tokens of each sequence, and one of padding."""
        slots = [
            int(table[index, p // BLOCK]) * BLOCK + p % BLOCK
            for index, part in enumerate(parts)
            for p in part
        ]
        starts = [0, *accumulate(map(len, parts))]
        made = Step(
            starts, [part.stop for part in parts], table, torch.tensor([*slots, -1]), IMAGES
        )
        q, k, v = (
            torch.cat([*(x[list(part)] for x, part in zip(xs, parts, strict=True)), xs[0][:1]])
            for xs in (queries, keys, values)
        )
        made.store(k, v, cache)
        return made, q

    first_kept = [max(0, old + 1 - layer.window) if layer.window else 0 for old, _ in SEQUENCES]
    step([range(first, old) for first, (old, _) in zip(first_kept, SEQUENCES, strict=True)])
    now, step_queries = step([range(old, old + new) for old, new in SEQUENCES])
    out = torch.zeros_like(step_queries)
    now.attend(layer, step_queries, cache, out)

    expected = []
    for index, (old, new) in enumerate(SEQUENCES):
        images = IMAGES.get(index, []) if layer.sees_whole_images else []
        for position in range(old, old + new):
            seen = [p for p in range(old + new) if may_see(position, p, layer.window, images)]
            for head in range(HEADS):
                k, v = (x[index][seen, head // (HEADS // KV_HEADS)] for x in (keys, values))
                query = queries[index][position, head]
                expected.append(plain(query, k, v, layer.scale, layer.soft_cap))
    assert (out[:-1].flatten(0, 1) - torch.stack(expected)).abs().max() < tolerance


@pytest.mark.parametrize("window", [0, 3])
def test_attention_both_ways_stays_within_each_prompt(window, monkeypatch):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 5)
    torch.manual_seed(0)
    starts, queries = [0, 1, 13, 17], torch.randn(17, HEADS, WIDTH)
    keys, values, out = *torch.randn(2, 17, KV_HEADS, WIDTH), torch.zeros_like(queries)
    step = Step(starts, [1, 12, 4], None, None, {})
    step.attend_both_ways(Layer(0.3, window), queries, keys, values, out)
    for start, end in pairwise(starts):
        for position, head in product(range(start, end), range(HEADS)):
            seen = [p for p in range(start, end) if not window or abs(p - position) < window]
            k, v = (x[seen, head // (HEADS // KV_HEADS)] for x in (keys, values))
            expected = plain(queries[position, head], k, v, 0.3)
            assert (out[position, head] - expected).abs().max() < 1e-5


def test_latent_attention_reads_prompts():
    torch.manual_seed(0)
    q, k, v = torch.randn(9, 2, 12), torch.randn(9, 2, 12), torch.randn(9, 2, 8)
    starts = SimpleNamespace(query_start_loc=torch.tensor([0, 4, 9]))
    out = latent_attention.prefill(
        SimpleNamespace(scale=0.4, _prefill_metadata=starts), q, k, v, False
    )
    for token in range(9):
        seen = slice(0 if token < 4 else 4, token + 1)
        for head in range(2):
            expected = plain(q[token, head], k[seen, head], v[seen, head], 0.4)
            assert (out[token, head] - expected).abs().max() < 1e-5


def test_latent_attention_generates():
    torch.manual_seed(0)
    cache, queries, out = torch.randn(6, BLOCK, 12), torch.randn(2, 3, 12), torch.zeros(2, 3, 8)
    table, lengths = [[4, 1, 3], [2, 5, 0]], [10, 4]
    latent_attention.decode(out, queries, cache, 0.4, torch.tensor(table), torch.tensor(lengths))
    for index, length in enumerate(lengths):
        latents = torch.stack([cache[table[index][p // BLOCK], p % BLOCK] for p in range(length)])
        for head in range(3):
            expected = plain(queries[index, head], latents, latents[:, :8], 0.4)
            assert (out[index, head] - expected).abs().max() < 1e-5
