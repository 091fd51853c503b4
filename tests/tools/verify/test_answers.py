"""How far apart two answers are, on figures worked out by hand."""

import math

import pytest

from chiasm.tools.verify.client import Answer, distance


def answer(*steps):
    """Each step maps tokens to log-probabilities, with the chosen one first."""
    ranked = [[{"token": t, "logprob": score} for t, score in step.items()] for step in steps]
    content = [tokens[0] | {"top_logprobs": tokens} for tokens in ranked]
    return Answer({"choices": [{"logprobs": {"content": content}}]}, {})


@pytest.mark.parametrize(
    ("second_step", "expected"),
    [
        ({"c": -0.9, "d": -1.1}, (0.1, 2)),
        ({"d": -0.7, "c": -0.9}, (0.2, 1)),  # a near tie that tipped
        ({"x": -0.7, "y": -0.9}, (math.inf, 1)),  # equal figures, but of other tokens
    ],
)
def test_answers_are_compared_until_they_part(second_step, expected):
    first_step = {"a": -0.1, "b": -3}
    one = answer(first_step, {"c": -0.7, "d": -0.9}, {"e": -5})
    assert distance(one, answer(first_step, second_step)) == pytest.approx(expected)
