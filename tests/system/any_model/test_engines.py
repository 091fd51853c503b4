"""Models that ask more of the engine."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.any_model import ask, assert_matches
from tests.support.engines import GPU_RUNNER
from tests.support.photos import noise
from tests.support.processes import Gateway, RedisServer, Serve, Service, wait_until
from tests.system.any_model.checks import assert_every_kind_matches

pytestmark = [pytest.mark.engine, pytest.mark.slow]
RUNNING = "vllm:num_requests_running"


def test_gemma_4_with_experts_and_images_that_attend_both_ways(architecture):
    """Such an image is read in one step, so steps end between images."""
    model = architecture("Gemma4")
    options = {"max_model_len": 4096, "engine_args": "--max-num-batched-tokens 2560"}
    with Serve(model.folder, **options) as stack:
        assert_every_kind_matches(stack.wait_ready(), model)
        parts = ["one two " * 422, noise((300, 200), 5), "What?"]
        reply = ask(stack, parts)
    rows = reply.prompt_token_ids.index(model.reference.model.config.image_token_id)
    assert 2500 < rows < 2560
    assert_matches(reply, model.reference, parts)


def test_a_late_embedding_and_a_preemption_on_the_gpus_runner(architecture):
    """The large request is first in the engine. Once it can go on, it takes all of the KV cache."""
    model, images = architecture("Qwen2_5_VL"), [noise((252, 252), seed) for seed in range(7)]
    small, large = [images[0], "one two " * 10], ["two one " * 8, *images[1:]]
    engine = "--num-gpu-blocks-override 21 --max-num-batched-tokens 128 --max-num-seqs 8"
    with ExitStack() as running:
        start = running.enter_context
        cached = {"redis_url": (redis := start(RedisServer())).url}
        options = {"max_model_len": 640, "engine_args": engine, "embedding_timeout": 120}
        decoder = start(Service("decoder", model.folder, GPU_RUNNER, **cached, **options))
        encoder = start(Service("encoder", model.folder, **cached))
        peers = {"encoder_peers": encoder.address}
        preprocessor = start(Service("preprocessor", model.folder, **cached, **peers))
        peers = {"decoder_peers": decoder.address, "preprocessor_peers": preprocessor.address}
        gateway = start(Gateway(model.folder, **peers))
        for service in (decoder, encoder, preprocessor, gateway):
            service.wait_ready()

        ask(gateway, small)  # so that the layout of this size is known
        redis.client.flushall()
        with ThreadPoolExecutor(2) as pool:
            with encoder.frozen():
                first = pool.submit(ask, gateway, large)
                wait_until(lambda: decoder.metric(RUNNING) == 1)
                second = pool.submit(ask, gateway, small, 60)
                wait_until(lambda: decoder.metric(RUNNING) == 2)
                assert not first.done()
            assert_matches(first.result(), model.reference, large)
            assert_matches(second.result(), model.reference, small)
        assert decoder.metric("vllm:num_preemptions_total") > 0
