import base64
from io import BytesIO

import pytest
from PIL import Image, ImageChops

from chiasm_loadtest import pictures
from chiasm_loadtest.plan import LoadSpec, Scenario
from chiasm_loadtest.scenarios import messages


def urls(plan, conversation, answers=()):
    contents = [
        turn["content"] for turn in messages(plan, conversation, answers) if turn["role"] == "user"
    ]
    return [p[p["type"]]["url"] for parts in contents for p in parts if p["type"] != "text"]


def picture(url):
    return Image.open(BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.mark.parametrize("scenario", sorted(set(Scenario) - {Scenario.FOLDER}))
def test_the_seed_decides_the_requests(scenario):
    def request(seed):
        pictures.photo.cache_clear()
        return messages(LoadSpec.of(scenario, seed=seed, image_size=(65, 49)), 2, [])

    assert request(1) == request(1) != request(2)


@pytest.mark.parametrize(("share", "distinct"), [(0, 100), (0.5, 50), (0.8, 20), (1, 1)])
def test_the_share_of_repeats_is_exact(share, distinct):
    plan = LoadSpec.of(Scenario.REPEATS, repeat_share=share, image_size=(32, 32))
    assert len({url for number in range(100) for url in urls(plan, number)}) == distinct


def test_a_screenshot_changes_in_one_corner():
    plan = LoadSpec.of(Scenario.SCREENSHOTS)
    (first,), (second,) = urls(plan, 0), urls(plan, 0, ["Clicked."])
    assert ImageChops.difference(picture(first), picture(second)).getbbox() == (
        1727,
        971,
        1920,
        1080,
    )


def test_the_soak_sends_32_new_jpegs_of_512_pixels():
    sent = [url for number in range(2) for url in urls(LoadSpec.of(Scenario.SOAK), number)]
    assert len(set(sent)) == 64
    assert {(image.format, image.size) for image in map(picture, sent)} == {("JPEG", (512, 512))}
