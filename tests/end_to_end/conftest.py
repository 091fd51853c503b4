import pytest

from chiasm.settings import DEFAULT_MODEL
from tests.support.processes import RedisServer, Serve


@pytest.fixture(scope="session")
def stack(smolvlm):
    """`chiasm serve` with real SmolVLM2 weights, by their hub id. `stack.redis` is its cache."""
    with RedisServer() as redis, Serve(DEFAULT_MODEL, redis_url=redis.url) as serve:
        serve.redis = redis
        yield serve.wait_ready()
