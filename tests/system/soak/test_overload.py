"""More images wait for the engine than the decoder can stage, or than Redis has kept."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.photos import noise, user
from tests.support.processes import wait_until

pytestmark = [pytest.mark.engine, pytest.mark.slow]

NUM_REQUESTS, NUM_IMAGES = 64, 32


def test_a_backlog_whose_embeddings_were_evicted_is_worked_off(stack):
    def ask(number):
        images = [noise((56, 56), number * NUM_IMAGES + index) for index in range(NUM_IMAGES)]
        return stack.chat(user(*images), max_tokens=1, timeout=400).usage.completion_tokens

    total = NUM_REQUESTS * NUM_IMAGES
    engine = next(p for p in stack.child("decoder").children() if "EngineCore" in p.cmdline()[0])
    with (
        ThreadPoolExecutor(NUM_REQUESTS) as clients,
        stack.growth("chiasm_encoded_units_total") as encoded,
    ):
        engine.suspend()
        try:
            answers = clients.map(ask, range(NUM_REQUESTS))
            wait_until(lambda: encoded() >= total, 200)
            stack.redis.client.flushall()
        finally:
            engine.resume()
        assert list(answers) == [1] * NUM_REQUESTS
        assert encoded() > total
