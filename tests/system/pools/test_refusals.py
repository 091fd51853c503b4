"""Each budget before the decoder refuses by its flag. tests/system/staging has the decoder's."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from PIL import Image

from chiasm.wire.v1.common_pb2 import UnitShape
from tests.support.clips import Video
from tests.support.encoders import pixels_withheld
from tests.support.photos import file_of, image_part, noise, user
from tests.support.processes import Gateway, Service, wait_until
from tests.support.replies import CHAT, HELLO, error_of
from tests.support.scripted import scripted_stack
from tests.support.web import web_server

pytestmark = pytest.mark.slow

MB = 10**6


@pytest.fixture(scope="module")
def running(tiny):
    with scripted_stack(
        tiny("kimi-k2.5"),
        gateway={"max_held_bytes": 50 * MB, "max_videos": 1},
        preprocessor={
            "allowed_private_hosts": "127.0.0.1",
            "max_media_requests": 5,
            "max_media_bytes": 60 * MB,
            "max_backlog_tokens": 1024,
            "max_pixel_bytes": 5 * MB,
        },
        encoder={"max_queued_bytes": 800_000},
    ) as stack:
        yield stack


@pytest.fixture
def stack(running):
    yield running
    for service in (running, running.preprocessor, running.encoder):
        wait_until(lambda: service.metric("chiasm_budget_used") == 0)  # noqa: B023


def post(gateway, *parts):
    return gateway.http.post(CHAT, json={"messages": [user(*parts)]})


def filler(num_bytes):
    """A part with a data URL of about this size."""
    return image_part(bytes(num_bytes * 3 // 4))


@contextmanager
def under_way(gateway, count, *parts):
    """Requests that hold their budgets, since one of their URLs does not answer."""
    with ThreadPoolExecutor(count) as pool, web_server() as web:
        web.routes["/slow"] = lambda handler: web.closing.wait(30)
        for _ in range(count):
            pool.submit(post, gateway, image_part(f"{web.url}/slow"), *parts)
        wait_until(lambda: len(web.seen) == count)
        yield


def assert_refused(response, status, flag):
    assert f"--{flag}" in error_of(response, status)["message"]


def test_held_bytes(stack):
    assert_refused(post(stack, filler(51 * MB)), 413, "max-held-bytes")
    with under_way(stack, 1, filler(30 * MB)):
        assert_refused(post(stack, filler(21 * MB)), 429, "max-held-bytes")
        stack.chat(*HELLO)


def unrepaired(num_bytes):
    """A filler that goes to the preprocessor as a URL. That counts, and then its file too."""
    part = filler(num_bytes)
    part["image_url"]["url"] += "\n"
    return part


def test_media_bytes_which_a_known_file_does_not_take(stack):
    known, new = (image_part(file_of(noise((28, 28), seed)) + bytes(9 * MB)) for seed in (8, 9))
    assert post(stack, known).is_success
    assert_refused(post(stack, unrepaired(40 * MB)), 413, "max-media-bytes")
    with under_way(stack, 1, unrepaired(30 * MB)):
        assert_refused(post(stack, new), 429, "max-media-bytes")
        assert post(stack, known).is_success
        stack.chat(user(noise((28, 28))))


def test_backlog_tokens_refuse_new_work_and_a_full_encoder_does_not(stack):
    large = UnitShape(frames=1, height=448, width=448, num_rows=256)
    with ThreadPoolExecutor(4) as pool:
        with pixels_withheld(stack.encoder, b"held", large):
            replies = []
            for seed in range(4):
                replies.append(pool.submit(post, stack, noise((448, 448), seed)))
                wait_until(
                    lambda: (
                        stack.preprocessor.metric("chiasm_preprocessor_stalled_units")
                        == len(replies)
                    )
                )
            assert_refused(post(stack, noise((28, 28), 4)), 429, "max-backlog-tokens")
        assert [reply.result().status_code for reply in replies] == [200] * 4


def test_a_file_or_a_unit_that_can_never_fit(stack):
    assert_refused(post(stack, noise((1400, 1400))), 413, "max-pixel-bytes")
    assert_refused(post(stack, noise((560, 560))), 413, "max-queued-bytes")


def test_too_many_videos(stack):
    clip = Video.noise((64, 64), 2, fps=1)
    assert error_of(post(stack, clip, clip))["code"] == "too_many_videos"


def test_a_refusal_during_a_large_upload_keeps_its_status(stack):
    body = stack.http.build_request("POST", CHAT, json={"messages": [user(filler(20 * MB))]})
    with under_way(stack, 5):
        assert Counter(stack.http.send(body).status_code for _ in range(40)) == {429: 40}
    spills = [s for s in stack.metrics() if s.name == "chiasm_peer_spills_total"]
    assert {sample.labels["cause"] for sample in spills} == {"overloaded"}


def test_a_file_that_takes_too_long_to_decode(stack):
    options = {"encoder_peers": stack.encoder.address, "decode_timeout": 0.1}
    large = image_part(file_of(Image.new("RGB", (7000, 7000)), compress_level=1))
    with (
        Service("preprocessor", stack.model, **options) as hasty,
        Gateway(
            stack.model, preprocessor_peers=hasty.address, decoder_peers=stack.decoder.address
        ) as gateway,
    ):
        wait_until(lambda: hasty.wait_ready().metric("chiasm_peers", state="ready"))
        gateway.wait_ready()
        # On a busy machine the worker gets too little of the time to blame the file: a 503.
        replies = (post(gateway, large) for _ in range(10))
        error = error_of(next(reply for reply in replies if reply.status_code != 503))
    assert "more than 0.1 seconds to decode" in error["message"]
