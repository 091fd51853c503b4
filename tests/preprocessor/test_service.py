"""A real preprocessor, seen through the gateway."""

import pytest

from tests.support.photos import data_url, file_of, image_part, noise, photo, user
from tests.support.processes import Gateway
from tests.support.replies import CHAT, error_of
from tests.support.scripted import scripted_stack
from tests.support.web import web_server


@pytest.fixture(scope="module")
def stack(tiny):
    options = {"allowed_private_hosts": "127.0.0.1"}
    with scripted_stack(tiny("kimi-k2.5"), preprocessor=options) as running:
        yield running


def unit_keys(stack, *parts):
    stack.chat(user(*parts))
    return [span.unit_key for span in stack.decoder.starts[-1].spans]


def test_the_bytes_decide_not_the_declared_type_or_the_url(stack):
    first, second = noise((56, 84), 1), noise((56, 84), 2)
    expected = unit_keys(stack, first, second)
    assert (
        unit_keys(stack, image_part(data_url(file_of(first, "TIFF"), "image/jpg"))) == expected[:1]
    )
    with web_server() as web:
        for image, key in zip([first, second], expected, strict=True):
            web.routes["/photo.jpg"] = file_of(image)
            assert unit_keys(stack, image_part(f"{web.url}/photo.jpg")) == [key]


def test_equal_indices_with_another_palette_are_another_image(stack):
    first = noise((56, 56)).quantize(8)
    second = first.copy()
    second.putpalette(first.getpalette()[::-1])
    assert len(set(unit_keys(stack, first, second))) == 2


@pytest.mark.slow
def test_a_large_photo_in_a_large_data_url_is_scaled_down(stack):
    file = file_of(photo("astronaut", (4032, 3024)), "BMP")
    assert len(file) > 30_000_000
    unit_keys(stack, image_part(file))
    assert [span.num_rows for span in stack.decoder.starts[-1].spans] == [4144]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF"])
def test_a_truncated_file_is_named(stack, format):
    file = file_of(photo("chelsea"), format)
    messages = [user(noise((56, 56)), image_part(file[: len(file) * 3 // 4]))]
    error = error_of(stack.http.post(CHAT, json={"messages": messages}))
    assert (error["param"], error["code"]) == ("messages[0].content[1]", "invalid_image")
    assert unit_keys(stack, image_part(file))


def test_each_resizer_has_its_own_keys_in_one_cache(stack, tiny):
    """The file is the same, so a source key without the resizer would give the first's units."""
    peers = {"preprocessor_peers": stack.preprocessor.address}
    peers["decoder_peers"] = stack.decoder.address
    large, small = noise((700, 3300), 3), noise((56, 84), 4)  # only the first is resized

    def keys_through(gateway):
        gateway.chat(user(large, small, detail="low"))
        return [span.unit_key for span in stack.decoder.starts[-1].spans]

    with Gateway(tiny("kimi-k2.5"), resizer="pillow", **peers) as exact:
        fast_keys, exact_keys = keys_through(stack), keys_through(exact.wait_ready())
        assert (keys_through(stack), keys_through(exact)) == (fast_keys, exact_keys)
    assert fast_keys[0] != exact_keys[0]
    assert fast_keys[1] == exact_keys[1]
