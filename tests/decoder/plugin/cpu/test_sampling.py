import pytest
import torch

from chiasm.decoder.plugin.cpu import sampling

NEVER = -torch.inf


def draw(logits, temperature, seeds, positions, scale=True):
    count = len(seeds)
    settings = torch.full([count], temperature), torch.tensor(seeds), torch.tensor(positions)
    rows = torch.tensor(logits).repeat(count, 1)
    return sampling.gumbel_sample(rows, torch.arange(count), *settings, scale, False, False)


@pytest.mark.parametrize(("temperature", "scale"), [(1.0, True), (0.5, True), (0.5, False)])
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_tokens_are_drawn_by_their_probabilities(temperature, scale, varied):
    logits, count = [0.0, 1.0, NEVER, -1.0], 3000
    inputs = {"seeds": [-5] * count, "positions": [3] * count} | {varied: list(range(count))}
    shares = draw(logits, temperature, scale=scale, **inputs).bincount(minlength=4) / count
    expected = (torch.tensor(logits) / (temperature if scale else 1)).softmax(0)
    assert (shares - expected).abs().max() < 0.03  # over three standard deviations
    assert shares[2] == 0


def test_a_draw_depends_on_nothing_else_in_the_batch():
    logits = [0.0] * 1000
    assert draw(logits, 1.0, [1, 2, 3], [7, 8, 9])[2] == draw(logits, 1.0, [3], [9])[0]
    assert draw([0.0, 0.1, 0.0], 0.0, range(20), range(20)).tolist() == [1] * 20


def test_allowed_tokens_biases_and_min_tokens():
    logits = torch.tensor([[1.0, 2, 3, 4]] * 3 + [[NEVER, NEVER, NEVER, 4]])
    # The rows of settings are in the other order.
    sampling.apply_logit_bias(
        logits,
        expanded_idx_mapping=torch.tensor([3, 2, 1, 0]),
        positions=torch.tensor([8, 9, 8, 8]),
        num_allowed_token_ids=torch.tensor([0, 0, 0, 2]).int(),
        allowed_token_ids=torch.tensor([[0, 2]] * 4).int(),
        num_logit_bias=torch.tensor([0, 0, 0, 2]).int(),
        logit_bias_token_ids=torch.tensor([[2, 1]] * 4).int(),
        logit_bias=torch.tensor([[0.5, 9]] * 4),
        min_lens=torch.tensor([10, 10, 10, 0]).int(),
        num_stop_token_ids=torch.tensor([1, 1, 1, 1]).int(),
        restore_when_all_masked=torch.tensor([1, 1, 0, 0]).int(),
        stop_token_ids=torch.tensor([[3, 0]] * 4).int(),
        check_all_masked_rows=True,
    )
    assert logits.tolist() == [
        [1, NEVER, 3.5, NEVER],
        [1, 2, 3, 4],  # it has just reached its least length
        [1, 2, 3, NEVER],
        [NEVER, NEVER, NEVER, 4],  # a grammar allows only the end
    ]
