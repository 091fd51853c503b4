"""Staging in every layout of the engine. Each answer is checked against transformers'."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
import pytest

from tests.support.photos import user
from tests.support.processes import wait_until
from tests.system.staging.conftest import BUDGET_UNITS, LAYOUTS, ROWS, UNIT_BYTES, with_layouts

pytestmark = pytest.mark.engine

ENCODED = "chiasm_encoded_units_total"
STAGED = "chiasm_decoder_units_total"
PREEMPTIONS = "vllm:num_preemptions_total"
READ = {"name": "chiasm_cache_bytes_total", "direction": "read"}
# More than a KV block, so that a prefix hit ends after the image before it.
FILLER = "one two " * 20

every_layout = with_layouts()
chunked_layouts = with_layouts(*(name for name, layout in LAYOUTS.items() if layout.chunked))


def cached_tokens(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@every_layout
def test_text_and_images_in_any_order(stack):
    first, second = stack.images(2)
    for parts in (["Only text."], [first, "What?"], ["Is", second, "like", first, second]):
        stack.ask_and_check(parts)
    if stack.layout.env:
        assert "[model_runner.py" in stack.decoder.log  # and not standalone_model_runner.py
        assert "on demand in AsyncScheduler" in stack.decoder.log


@chunked_layouts
def test_a_covered_turn_moves_only_what_is_past_the_hit(stack):
    *earlier, new = stack.images(6)
    stack.ask_and_check([*earlier, FILLER])
    stack.redis.client.flushall()
    with stack.encoder.growth(ENCODED) as encoded, stack.decoder.growth(**READ) as read:
        reply = stack.ask_and_check([*earlier, FILLER, "And now?"])
        assert cached_tokens(reply) > 5 * ROWS
        assert (encoded(), read()) == (0, 0)
        stack.ask_and_check([*earlier, FILLER, new])
        assert (encoded(), read()) == (1, UNIT_BYTES)


@chunked_layouts
def test_prefill_goes_up_to_a_late_image_and_others_keep_moving(stack):
    *earlier, late = stack.images(4)
    parts = [*earlier, FILLER, late, "What?"]
    with ThreadPoolExecutor(1) as pool, stack.decoder.growth(STAGED) as staged:
        with stack.held_back(late):
            waiting = pool.submit(stack.ask, parts)
            wait_until(lambda: stack.decoder.metric("vllm:kv_cache_usage_perc") > 9 / 34)
            stack.ask_and_check(["Only text."])
            # No request with these images has ended, so only the waiting one can have read them.
            assert cached_tokens(stack.ask_and_check([*earlier, FILLER, "Other."])) > 3 * ROWS
            assert (staged(), waiting.done()) == (3, False)
        with stack.decoder.growth(PREEMPTIONS) as preemptions:
            assert cached_tokens(stack.check(waiting.result(), parts)) == 0
            assert (staged(), preemptions()) == (4, 0)


@with_layouts("kimi")
def test_an_engine_without_chunks_waits_for_the_whole_prompt_and_serves_others(stack):
    *earlier, late, other = stack.images(4)
    with ThreadPoolExecutor(1) as pool:
        with stack.held_back(late):
            waiting = pool.submit(stack.ask, [*earlier, late])
            wait_until(lambda: stack.used("max-embedding-bytes") == 3 * UNIT_BYTES)
            stack.ask_and_check(["Only text."])
            stack.ask_and_check([other])
            assert not waiting.done()
        stack.check(waiting.result(), [*earlier, late])


@chunked_layouts
def test_preemption_after_a_prefix_hit_with_redis_empty(stack):
    """The large request is first in the engine. Once it can go on, it takes all of the KV cache."""
    large, small = stack.images(11), [*stack.images(2), FILLER]
    stack.ask(small)
    stack.redis.client.flushall()
    with (
        ThreadPoolExecutor(2) as pool,
        stack.decoder.growth(PREEMPTIONS) as preemptions,
        stack.decoder.growth(STAGED, origin="repaired") as repaired,
    ):
        with stack.held_back(large[0]):
            first = pool.submit(stack.ask, [FILLER, *large])
            wait_until(lambda: stack.decoder.metric("vllm:num_requests_running") == 1)
            second = pool.submit(stack.ask, small, stack.layout.long_answer_tokens)
            wait_until(lambda: stack.decoder.metric("vllm:num_requests_running") == 2)
        stack.check(first.result(), [FILLER, *large])
        assert cached_tokens(stack.check(second.result(), small)) > 2 * ROWS
        assert preemptions() > 0
        assert repaired() > 0


@with_layouts("kimi")
def test_preemption_without_a_prefix_cache_with_redis_empty(stack):
    requests = [[*stack.images(3), FILLER] for _ in range(3)]
    with ThreadPoolExecutor(3) as pool, stack.decoder.growth(PREEMPTIONS) as preemptions:
        replies = [pool.submit(stack.ask, parts, 300) for parts in requests]
        while not all(reply.done() for reply in replies):
            stack.redis.client.flushall()
            time.sleep(0.05)
        assert preemptions() > 0
    for parts, reply in zip(requests, replies, strict=True):
        stack.check(reply.result(), parts)


@every_layout
def test_a_client_that_leaves_while_its_image_is_awaited(stack):
    first, late, last = stack.images(3)
    with stack.held_back(late):
        with stack.abandoned(user(first, late, last)):
            wait_until(lambda: stack.staged_files())
        wait_until(lambda: stack.decoder.metric("chiasm_budget_used") == 0)
        wait_until(lambda: stack.decoder.metric("vllm:kv_cache_usage_perc") == 0)
    stack.ask_and_check([first, late, last])


@every_layout
@pytest.mark.slow
def test_an_encoder_that_dies_while_its_image_is_awaited(stack):
    known, late = stack.images(2)
    stack.ask([known])
    with ThreadPoolExecutor(1) as pool, stack.held_back(late):
        waiting = pool.submit(stack.ask, ["Look.", known, late])
        wait_until(lambda: stack.used("max-embedding-bytes"))
        stack.encoder.kill()
        with pytest.raises(openai.InternalServerError, match="No encoder is ready") as error:
            waiting.result()
    assert error.value.status_code == 503
    assert not [s for s in stack.gateway.metrics() if s.name == "chiasm_peer_spills_total"]
    stack.ask_and_check(["Still there?", known])


@every_layout
@pytest.mark.slow
def test_requests_that_each_exceed_the_whole_budget(stack):
    requests = [stack.images(BUDGET_UNITS + 1) for _ in range(2)]
    if not stack.layout.chunked:
        with pytest.raises(openai.APIStatusError, match="--max-embedding-bytes") as error:
            stack.ask(requests[0])
        assert error.value.status_code == 413
        requests = [images[:-1] for images in requests]  # each fits, but not both
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(stack.ask, parts) for parts in requests]
        while not all(reply.done() for reply in replies):
            assert stack.used("max-embedding-bytes") <= BUDGET_UNITS * UNIT_BYTES
    for parts, reply in zip(requests, replies, strict=True):
        stack.check(reply.result(), parts)


@every_layout
def test_a_full_dev_shm_changes_nothing(stack):
    filler = Path(f"/proc/{stack.decoder.process.pid}/root/dev/shm/filler")
    try:
        with filler.open("wb", 0) as file, suppress(OSError):
            while True:
                file.write(bytes(2**24))
        assert os.statvfs(filler).f_bavail == 0
        stack.ask_and_check(stack.images(2))
    finally:
        filler.unlink()


@every_layout
def test_shared_memory_that_cannot_be_had_fails_only_that_request(stack):
    parts, pid = stack.images(1), stack.decoder.process.pid
    _, hard = usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (UNIT_BYTES // 2, hard))
    try:
        with pytest.raises(openai.InternalServerError, match="cannot stage an embedding"):
            stack.ask(parts)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
    stack.ask_and_check(parts)
