import functools
from contextlib import ExitStack

import pytest

from chiasm.runtime.settings import DEFAULT_MODEL
from tests.support.processes import RedisServer, Serve


@pytest.fixture(scope="package")
def stack(smolvlm):
    """`chiasm serve` with real SmolVLM2 weights, by their hub id. `stack.redis` is its cache."""
    with (
        RedisServer() as redis,
        Serve(DEFAULT_MODEL, resizer="pillow", redis_url=redis.url, max_model_len=1024) as serve,
    ):
        serve.redis = redis
        yield serve.wait_ready()


@pytest.fixture(scope="package")
def tiny_stack(tiny):
    """Gives `chiasm serve` on a family's tiny checkpoint, with its private Redis."""
    with ExitStack() as running:

        @functools.cache
        def start(family):
            return running.enter_context(
                Serve(tiny(family), resizer="pillow", max_model_len=8192)
            ).wait_ready()

        yield start
