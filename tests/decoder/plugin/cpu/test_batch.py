"""The runner's bookkeeping, on one step that is small enough to work out by hand.

Row 2 is answering: its prompt has 3 tokens, and 4 are computed. Row 0 reads tokens 2 to 4 of a
prompt of 6. Row 1 is not in the step.
"""

import torch

from chiasm.decoder.plugin.cpu import batch


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


ROWS, STARTS = torch.tensor([2, 0]), ints([0, 1, 4])
PROMPT_LENGTHS, COMPUTED = ints([6, 9, 3]), ints([2, 7, 4])
TOKENS = ints([[10, 11, 12, 13, 14, 15, 99], [0] * 7, [30, 31, 32, 33, 34, 99, 99]])
BLOCKS = ints([[7, 3, 5], [1, 1, 1], [4, 9, 6]])


def test_block_tables_are_gathered_without_stale_blocks():
    out = ints([[-1] * 3] * 4)
    batch.gather_block_table(BLOCKS, out, ROWS, ints([2, 3, 3]), 3)
    assert out.tolist() == [[4, 9, 6], [7, 3, 0], [0, 0, 0], [-1, -1, -1]]


def test_positions_lengths_and_places_in_the_cache():
    positions, lengths, slots = torch.zeros(5).long(), ints([9, 9, 9]), torch.zeros(5).long()
    batch.prepare_positions(ROWS, STARTS, COMPUTED, positions, lengths)
    assert (positions.tolist(), lengths.tolist()) == ([4, 2, 3, 4, 0], [5, 5, 0])
    batch.compute_slot_mapping(BLOCKS, slots, ROWS, STARTS, positions, 2, True, -1)
    assert slots.tolist() == [12, 6, 7, 10, -1]
    batch.compute_slot_mapping(BLOCKS, slots, ROWS, STARTS, positions, 2, False, -1)
    assert slots.tolist() == [-1] * 5


def test_input_tokens():
    inputs, upcoming = ints([-1] * 4), ints([[-1] * 3] * 2)
    batch.prepare_prefill_inputs(inputs, upcoming, ROWS, STARTS, TOKENS, PROMPT_LENGTHS, COMPUTED)
    assert inputs.tolist() == [-1, 12, 13, 14]
    assert upcoming.tolist() == [[15, -1, -1], [0, -1, -1]]
    sampled = torch.tensor([[77], [88], [34]])
    wanted = batch.insert_sampled_tokens(
        inputs, ROWS, sampled, STARTS, ints([5, 5]), PROMPT_LENGTHS, None, None, 2, 1
    )
    assert (inputs.tolist(), wanted.tolist()) == ([34, 12, 13, 14], [0, 3])
    assert batch.following_tokens(4, STARTS, ROWS, COMPUTED, TOKENS).tolist() == [99, 13, 14, 15]


def test_mrope_positions():
    known, out = torch.arange(6 * 7).view(6, 7).int(), torch.zeros(2, 4).long()  # two axes
    batch.prepare_mrope_positions(
        out, known, ints([5, 0, -3]), ROWS, STARTS, PROMPT_LENGTHS, COMPUTED
    )
    assert out.tolist() == [[1, 2, 3, 4], [1, 9, 10, 11]]


def test_a_step_is_recorded():
    computed, tokens, lengths = COMPUTED.clone(), TOKENS.clone(), ints([6, 9, 5])
    last, counts = torch.zeros(3, 1).long(), torch.zeros(3, 50).int()
    batch.record_step(
        torch.tensor([2, 0, -1]), computed, last, counts, torch.tensor([[41], [42], [43]]),
        ints([1, 0, 1]), ints([0, 0, 0]), ints([0, 1, 4, 5]), tokens, lengths,
    )  # fmt: skip
    assert (computed.tolist(), lengths.tolist()) == ([5, 7, 5], [6, 9, 6])
    assert (last.tolist(), counts.nonzero().tolist()) == ([[0], [0], [41]], [[2, 41]])
    assert (tokens != TOKENS).nonzero().tolist() == [[2, 5]]
    assert tokens[2, 5] == 41
