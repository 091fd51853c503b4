"""A tiny Kimi-VL with tiny images, and a Redis that soon has to evict."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import RedisServer, Serve

PATCH_LIMIT = 16
REDIS_BYTES = 8 * 2**20


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    limit = {"in_token_limit": PATCH_LIMIT}
    model = write_checkpoint("kimi-vl", tmp_path_factory.mktemp("soak"), preprocessor_config=limit)
    with (
        RedisServer(maxmemory=REDIS_BYTES) as redis,
        Serve(
            model, redis_url=redis.url, max_model_len=2048, log_level="warning", stall_timeout=300
        ) as serve,
    ):
        serve.redis = redis
        yield serve.wait_ready()
