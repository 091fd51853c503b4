"""A busy decoder sends several tokens in a chunk."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from tests.support.photos import user
from tests.support.processes import Serve, wait_until

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def test_chunks_grow_while_a_decoder_is_busy_and_no_token_is_lost(tiny):
    """One sequence runs and 256 wait, since a CPU's steps are short only with a few."""
    with Serve(tiny("smolvlm"), max_num_seqs=1, max_model_len=2048) as stack:
        stack.wait_ready()
        question, options = user("Go on."), {"max_tokens": 1500, "extra": {"ignore_eos": True}}
        expected = stack.chat(question, **options).choices[0].token_ids

        def chunks(stream):
            found = (getattr(chunk.choices[0], "token_ids", None) for chunk in stream)
            return list(filter(None, found))

        alone = chunks(stack.chat(question, stream=True, **options))
        with stack.chat(question, stream=True, **options) as stream, ThreadPoolExecutor() as pool:
            others = [pool.submit(stack.chat, question, n=128, max_tokens=1) for _ in range(2)]
            wait_until(lambda: stack.metric("chiasm_budget_used", budget="max-sequences") == 257)
            busy = chunks(stream)
        assert [len(other.result().choices) for other in others] == [128, 128]
    assert [*chain(*alone)] == [*chain(*busy)] == expected
    assert len(busy) < len(alone) / 2
