"""A reply of the whole stack, against a reference."""

import torch

from tests.support.photos import user

TOLERANCE = 2e-3  # on log-probabilities


def ask(stack, parts, max_tokens=12, history=(), model=None, **extra):
    """Each turn of `history` is a role, then its parts."""
    earlier = [user(*said) | {"role": role} for role, *said in history]
    return stack.chat(
        *earlier,
        user(*parts),
        model=model or stack.model,
        max_tokens=max_tokens,
        logprobs=True,
        top_logprobs=5,
        extra={"ignore_eos": True} | extra,
    )


def assert_matches(reply, reference, parts, tolerance=TOLERANCE, **options):
    """The reference scores our answer in one pass. It is its greedy one if each token is on top."""
    (choice,) = reply.choices
    prompt, expected = reference.score(parts, choice.token_ids, **options)
    assert reply.prompt_token_ids == prompt
    actual = torch.tensor(
        [[t.logprob for t in step.top_logprobs] for step in choice.logprobs.content]
    )
    error = (actual - expected.topk(5).values).abs().max()
    print(f"largest error in log-probabilities: {error:.1e}")
    assert error < tolerance, "the log-probabilities differ"
    assert choice.token_ids == expected.argmax(-1).tolist()


def assert_greedy_within_rounding(reply, reference, parts, steps=slice(None)):
    """Half precision may swap two tokens that are nearly as likely."""
    (choice,) = reply.choices
    _, expected = reference.score(parts, choice.token_ids)
    chosen = expected[range(len(expected)), choice.token_ids]
    assert (expected.max(-1).values - chosen)[steps].max() < 0.2
