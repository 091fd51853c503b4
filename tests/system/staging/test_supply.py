"""Where a wanted unit comes from, and what it costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.support.photos import file_of, image_part, user
from tests.support.processes import wait_until
from tests.support.replies import CHAT, error_of
from tests.support.web import web_server
from tests.system.staging.conftest import BUDGET_UNITS, ROWS, UNIT_BYTES, with_layouts

pytestmark = [pytest.mark.slow, pytest.mark.engine, with_layouts("one worker")]

ENCODED = "chiasm_encoded_units_total"
STAGED = "chiasm_decoder_units_total"
READ = {"name": "chiasm_cache_bytes_total", "direction": "read"}
FILLER = "one two " * 20


@contextmanager
def front(stack, gateway=None, **preprocessor):
    """A gateway and a preprocessor of their own, before the stack's encoder and decoder."""
    with (
        stack.another_preprocessor(allowed_private_hosts="127.0.0.1", **preprocessor) as preparing,
        stack.another_gateway(preparing, **gateway or {}) as own,
    ):
        own.preprocessor = preparing.wait_ready()
        wait_until(lambda: preparing.metric("chiasm_peers", state="ready"))
        yield own.wait_ready()


def forget(stack):
    """Empties Redis, and pushes the latest unit out of the engine's own cache."""
    stack.ask(stack.images(1), 1)
    stack.redis.client.flushall()


def test_a_cached_image_passes_a_window_full_of_unencoded_ones(stack):
    known, *new = stack.images(BUDGET_UNITS + 2)
    stack.ask(["First.", known], 1)
    stack.ask(stack.images(1), 1)  # which pushes it out of the engine's own cache
    with ThreadPoolExecutor(len(new)) as pool, ExitStack() as held:
        for image in new:
            held.enter_context(stack.held_back(image))
        waiting = [pool.submit(stack.ask, [image], 1) for image in new]
        wait_until(lambda: stack.used("max-embedding-bytes") == BUDGET_UNITS * UNIT_BYTES)
        reply = stack.ask(["Again.", known])
        assert not any(answer.done() for answer in waiting)
    stack.check(reply, ["Again.", known])
    for image, answer in zip(new, waiting, strict=True):
        stack.check(answer.result(), [image])


def test_choices_share_one_prefill_and_one_read(stack):
    message = user(*stack.images(3), FILLER)
    sampled = {"temperature": 1.5, "max_tokens": 8, "extra": stack.options}
    with (
        stack.decoder.growth(**READ) as read,
        stack.decoder.growth("vllm:prompt_tokens_total") as asked,
        stack.decoder.growth("vllm:prompt_tokens_cached_total") as cached,
    ):
        reply = stack.gateway.chat(message, n=16, seed=7, **sampled)
        assert read() == 3 * UNIT_BYTES
        # Each further choice computes only the prompt's last block of 32 again.
        assert asked() - cached() <= reply.usage.prompt_tokens + 15 * 32
    answers = [choice.token_ids for choice in reply.choices]
    assert len(set(map(tuple, answers))) == 16
    for index in (0, 1, 15):
        alone = stack.gateway.chat(message, seed=7 + index, **sampled)
        assert alone.choices[0].token_ids == answers[index]


def test_a_choice_that_a_stop_string_ends_leaves_the_engine(stack):
    sampled = {"temperature": 1.5, "seed": 3, "n": 2, "max_tokens": 400}
    sampled["extra"] = {"ignore_eos": True}
    first, second = (c.message.content for c in stack.gateway.chat(user("Go."), **sampled).choices)
    stop = next(first[i : i + 6] for i in range(5, 60) if first[i : i + 6] not in second)
    with stack.decoder.growth("vllm:generation_tokens_total") as generated:
        choices = stack.gateway.chat(user("Go."), stop=stop, **sampled).choices
        assert [c.message.content for c in choices] == [first.partition(stop)[0], second]
        assert generated() < 700


def test_requests_share_a_staged_unit(stack):
    shared, late = stack.images(2)
    requests = [[f"Request {number}:", late, shared] for number in range(3)]
    with ThreadPoolExecutor(3) as pool, stack.decoder.growth(**READ) as read:
        with stack.held_back(late):
            replies = [pool.submit(stack.ask, parts) for parts in requests]
            wait_until(lambda: stack.decoder.metric("vllm:num_requests_running") == 3)
            wait_until(lambda: read() == UNIT_BYTES)
            assert stack.used("max-embedding-bytes") == 2 * UNIT_BYTES
        for parts, reply in zip(requests, replies, strict=True):
            stack.check(reply.result(), parts)
        assert read() == 2 * UNIT_BYTES


@pytest.mark.parametrize("fault", ["evicted", "damaged"])
def test_only_the_units_that_redis_has_lost_are_encoded_again(stack, fault):
    images, cache = stack.images(10), stack.redis.client
    cache.flushall()
    stack.ask(images[:8])
    kept = set(cache.keys("chiasm:*:part:*"))
    stack.ask(["Then", *images[8:]])
    for name in set(cache.keys("chiasm:*:part:*")) - kept:
        cache.delete(name) if fault == "evicted" else cache.setrange(name, 20, b"damage")
    with stack.encoder.growth(ENCODED) as encoded:
        for opening in ("Anew.", "And it was stored."):
            stack.ask_and_check([opening, *images])
            assert encoded() == 2


def test_another_preprocessor_encodes_no_answered_image_after_a_flush(stack):
    turns = [user(*stack.images(3), FILLER)]
    stack.gateway.chat(*turns, extra=stack.options)
    turns += [{"role": "assistant", "content": "Yes."}, user(*stack.images(1))]
    with front(stack) as gateway, stack.encoder.growth(ENCODED) as encoded:
        stack.redis.client.flushall()
        reply = gateway.chat(*turns, extra=stack.options)
        assert reply.usage.prompt_tokens_details.cached_tokens > 3 * ROWS
        assert encoded() == 1
        # With another salt the prefix cache covers nothing, and the engine wants them all.
        cold = gateway.chat(*turns, extra=stack.options | {"cache_salt": "cold"})
        assert encoded() == 5
    assert cold.choices == reply.choices


def test_without_redis_units_pass_through_a_gateway_that_has_no_room_for_them(stack):
    images = stack.images(8)
    stack.redis.kill()
    with stack.encoder.growth(ENCODED) as encoded:
        stack.ask_and_check(images[:6])
        assert encoded() == 6
    with web_server() as web, front(stack, {"max_held_bytes": UNIT_BYTES // 2}) as gateway:
        web.routes.update({f"/{n}": file_of(image) for n, image in enumerate(images)})
        urls = [image_part(f"{web.url}/{n}") for n in range(8)]
        stack.check(stack.ask(["Look.", *urls], gateway=gateway), ["Look.", *images])
        assert gateway.metric("chiasm_budget_refusals_total") == 0


def test_an_admitted_request_waits_for_a_full_preprocessor(stack):
    (image,) = stack.images(1)
    with (
        web_server() as web,
        front(stack, max_media_requests=1) as gateway,
        ThreadPoolExecutor(2) as pool,
    ):
        stack.ask([image], gateway=gateway)
        forget(stack)
        web.routes["/slow"] = lambda handler: (web.closing.wait(30), handler.answer(404))
        with (
            gateway.preprocessor.growth("chiasm_rpc_calls_total") as prepared,
            stack.decoder.frozen(),
        ):
            admitted = pool.submit(stack.ask, ["Anew.", image], gateway=gateway)
            wait_until(prepared)
            slow = {"messages": [user(image_part(f"{web.url}/slow"))]}
            pool.submit(gateway.http.post, CHAT, json=slow)
            wait_until(lambda: web.seen)
        wait_until(lambda: stack.used("max-embedding-bytes"))
        error_of(gateway.http.post(CHAT, json={"messages": [user(image)]}), 429)
        assert not admitted.done()
        web.closing.set()
        stack.check(admitted.result(), ["Anew.", image])


def test_a_url_that_has_changed_fails_its_own_request_and_none_that_shares_the_unit(stack):
    image, other = stack.images(2)
    with web_server() as web, front(stack) as gateway, ThreadPoolExecutor(1) as pool:
        web.routes["/photo"], url = file_of(image), image_part(f"{web.url}/photo")
        stack.ask([url], gateway=gateway)
        forget(stack)
        files = iter([file_of(image), file_of(other)])
        web.routes["/photo"] = lambda handler: handler.answer(200, next(files))
        with stack.held_back(image):
            sharing = pool.submit(stack.ask, ["Mine.", image], gateway=gateway)
            wait_until(lambda: stack.used("max-embedding-bytes"))
            with pytest.raises(openai.ConflictError, match="content changed") as error:
                stack.ask(["Theirs.", url], gateway=gateway)
        assert error.value.code == "media_changed"
        stack.check(sharing.result(), ["Mine.", image])


def test_prompts_that_wait_leave_places_for_text_and_then_time_out(stack):
    (late,) = stack.images(1)
    with ThreadPoolExecutor(10) as pool, stack.held_back(late):
        began = time.monotonic()
        waiting = [pool.submit(stack.ask, [f"Number {n}:", late]) for n in range(10)]
        wait_until(lambda: stack.used("max-sequences") == 10)  # the engine has 8 places
        stack.ask_and_check(["Only text."])
        assert not any(reply.done() for reply in waiting)
        for reply in waiting:
            with pytest.raises(openai.InternalServerError, match="--embedding-timeout") as error:
                reply.result()
            assert (error.value.status_code, error.value.code) == (503, "embedding_timeout")
        assert time.monotonic() - began >= 20


@pytest.mark.parametrize(
    ("budget", "count", "words", "n"),
    [("max-sequences", 2, 1, 16), ("max-prefill-tokens", 4, 880, 1)],
)
def test_a_full_decoder_refuses_by_its_flag(stack, budget, count, words, n):
    (late,) = stack.images(1)
    message = user(late, " one" * words)
    with stack.held_back(late), ExitStack() as clients:
        for _ in range(count):
            clients.enter_context(stack.abandoned(message, n=n))
        wait_until(lambda: stack.used("max-sequences") == count * n)
        refused = stack.gateway.http.post(CHAT, json={"messages": [message]} | stack.options)
        assert f"--{budget}" in error_of(refused, 429)["message"]


def test_more_choices_than_a_decoder_ever_holds_are_too_large(stack):
    refused = stack.gateway.http.post(CHAT, json={"messages": [user("Hello")], "n": 33})
    assert "--max-sequences" in error_of(refused, 413)["message"]
