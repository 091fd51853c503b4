"""The pace of batches, where a step has a fixed cost and a cost for each token."""

import pytest

from chiasm.decoder.plugin.pace import Pace


@pytest.mark.parametrize(
    ("fixed_s", "token_s", "prompt_tokens", "least", "most"),
    [
        (0.02, 1e-4, 4000, 900, 1200),  # 30% of the prompt's 0.42 s is 1,060 tokens
        (0.02, 1e-5, 40, 350, 700),  # that is under the fixed cost, of which a fifth is 400
    ],
)
def test_steps_are_short_only_while_live_requests_come(
    fixed_s, token_s, prompt_tokens, least, most
):
    pace = Pace(8192)
    assert pace.allowed(0) == 8192
    pace.note_live_prompt(0, fixed_s + token_s * prompt_tokens)
    for _ in range(80):
        tokens = pace.allowed(1)
        pace.note_step(fixed_s + token_s * tokens, tokens)
    assert least <= pace.allowed(1) <= most
    assert pace.allowed(31) == 8192
