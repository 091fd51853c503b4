"""What only the large models need: several workers, and embeddings of a gigabyte."""

import pytest

from tests.support.checkpoints import tower_sizes, write_checkpoint
from tests.support.parity import ask, assert_matches
from tests.support.photos import noise, photo
from tests.support.processes import RedisServer, Serve

pytestmark = [pytest.mark.engine, pytest.mark.large]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("aria", {"tensor_parallel_size": 2}),
        ("kimi-k2.5", {"tensor_parallel_size": 2}),
        ("kimi-vl", {"pipeline_parallel_size": 2}),
        ("qwen3.5-moe", {"tensor_parallel_size": 2}),
        # Its first stage must hold the three layers that take deepstack levels.
        ("qwen3-vl", {"pipeline_parallel_size": 2, "env": {"VLLM_PP_LAYER_PARTITION": "3,1"}}),
    ],
    ids=["tensor-aria", "tensor-kimi", "pipeline", "tensor-qwen", "pipeline-qwen"],
)
def test_two_workers_give_the_references_answer(tiny, reference, family, options):
    parts = [photo("chelsea"), "Describe this."]
    with Serve(tiny(family), resizer="pillow", max_model_len=1024, **options) as stack:
        assert_matches(ask(stack.wait_ready(), parts), reference(family), parts)


def test_eight_of_the_largest_units_at_kimi_k25s_width(tmp_path):
    width, rows = 7168, 4464
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = tower_sizes(num_hidden_layers=0) | {"text_config": {"hidden_size": width} | narrow}
    folder = write_checkpoint("kimi-k2.5", tmp_path, config=config)
    parts = [noise((7291, 503), seed) for seed in range(8)]
    with (
        RedisServer(maxmemory="2gb") as redis,
        Serve(
            folder, resizer="pillow", redis_url=redis.url, redis_timeout=30, max_model_len=36000
        ) as stack,
    ):
        cached = ask(stack.wait_ready(), parts, max_tokens=2)
        assert cached.usage.prompt_tokens > 8 * rows
        assert stack.metric("chiasm_cache_bytes_total", direction="read") == 8 * rows * width * 4
        redis.kill()
        # The salt keeps the engine from reusing the spans that it has just seen.
        inline = ask(stack, parts, max_tokens=2, cache_salt="again")
        for origin in ("cache", "inline"):
            assert stack.metric("chiasm_decoder_units_total", origin=origin) == 8
    assert inline.choices == cached.choices
