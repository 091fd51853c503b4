"""Each family's tiny checkpoint, through every service, against its reference."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from tests.support.checkpoints import FAMILY_NAMES
from tests.support.clips import Video
from tests.support.parity import ask, assert_matches
from tests.support.photos import noise, photo, user
from tests.support.processes import wait_until

pytestmark = pytest.mark.engine
every_family = pytest.mark.parametrize("family", FAMILY_NAMES)


@every_family
@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(["What is a naïve 图片?"], id="text"),
        pytest.param([photo("chelsea"), "Describe this."], id="one image"),
        pytest.param(
            ["Is", noise((90, 400)), "like", photo("rocket"), noise((90, 400))], id="three"
        ),
    ],
)
def test_greedy_tokens_and_logprobs(tiny_stack, reference, family, parts):
    assert_matches(ask(tiny_stack(family), parts), reference(family), parts)


@every_family
def test_the_answer_depends_on_the_image(tiny_stack, family):
    replies = [ask(tiny_stack(family), [noise((200, 120), seed), "What?"]) for seed in range(3)]
    assert len({tuple(reply.choices[0].token_ids) for reply in replies}) == 3


@every_family
def test_the_comparison_notices_swapped_rows_and_columns(tiny_stack, reference, family):
    """The same patches, each with its row and column exchanged. Only positions tell them apart."""
    side = {"aria": 980, "smolvlm": 1536}.get(family, 280)  # sizes that are not resampled
    image = noise((side, side))
    swapped = image.copy()
    for top in range(0, 378, 14):
        for left in range(0, 378, 14):
            swapped.paste(image.crop((left, top, left + 14, top + 14)), (top, left))
    reply = ask(tiny_stack(family), [swapped])
    assert_matches(reply, reference(family), [swapped])
    with pytest.raises(AssertionError):
        assert_matches(reply, reference(family), [image])


@every_family
@pytest.mark.slow
def test_requests_that_arrive_while_others_decode(tiny_stack, reference, family):
    stack = tiny_stack(family)
    requests = [[noise((160, 100), seed), "Describe this."] for seed in range(10, 14)]
    requests[1:1] = [["Only text."], [noise((60, 300)), "and", noise((160, 100), 10)]]
    background = stack.chat(
        user("Go on."), stream=True, max_tokens=8000, extra={"ignore_eos": True}
    )
    with background, ThreadPoolExecutor(len(requests)) as pool:
        next(background)
        replies = list(pool.map(lambda parts: ask(stack, parts, max_tokens=60), requests))
    for parts, reply in zip(requests, replies, strict=True):
        assert_matches(reply, reference(family), parts)
    wait_until(lambda: stack.metric("chiasm_budget_used", budget="max-sequences") == 0)


@pytest.mark.models
def test_kimi_k25_video(tiny_stack, reference):
    parts = ["Compare", Video.noise((160, 90), 25, fps=5), "with", photo("coffee", (100, 60))]
    assert_matches(ask(tiny_stack("kimi-k2.5"), parts), reference("kimi-k2.5"), parts)


def test_smolvlm_video(tiny_stack, reference):
    # Flat frames, since transformers resizes video only with torchvision, which rounds otherwise.
    frames = [Image.new("RGB", (160, 90), (9 * i, 255 - 9 * i, 40)) for i in range(25)]
    parts = [Video.of(frames, fps=5), "What happens?"]
    assert_matches(ask(tiny_stack("smolvlm"), parts), reference("smolvlm"), parts)


@pytest.mark.parametrize("family", ["kimi-vl", "aria"])
def test_a_family_without_video_says_so(tiny_stack, family):
    with pytest.raises(
        openai.BadRequestError, match=r"content\[1\]: This model does not take video"
    ):
        ask(tiny_stack(family), ["See", Video.noise((64, 64), 2, fps=1)])


@pytest.mark.parametrize(
    ("family", "size", "rows"), [("kimi-vl", (6759, 153), 1338), ("kimi-k2.5", (7291, 503), 4464)]
)
def test_the_largest_unit_passes_through_the_engine(tiny_stack, reference, family, size, rows):
    """The other families' units all have the largest size."""
    stack, parts = tiny_stack(family), [noise(size)]
    reply = ask(stack, parts, max_tokens=2)
    assert max(map(reply.prompt_token_ids.count, set(reply.prompt_token_ids))) == rows
    assert_matches(reply, reference(family), parts)


@pytest.mark.models
def test_kimis_images_may_fill_the_context(tiny_stack, reference):
    """Its prompt is read in one step on a CPU, so the engine must hold every image at once."""
    parts = [noise((896, 896), seed) for seed in range(7)]
    reply = ask(tiny_stack("kimi-vl"), parts, max_tokens=2)
    assert reply.usage.prompt_tokens > 7 * 1024
    assert_matches(reply, reference("kimi-vl"), parts)


@pytest.mark.models
def test_options_are_part_of_the_source_key(tiny_stack, reference):
    parts = [photo("astronaut", (300, 200))]
    for options in ({}, {"max_image_size": 490}):
        reply = ask(tiny_stack("aria"), parts, mm_processor_kwargs=options)
        assert_matches(reply, reference("aria"), parts, **options)


def test_the_engine_watches_for_encoders_that_need_its_cores(tiny_stack):
    ask(stack := tiny_stack("smolvlm"), ["Hello."])
    engine = stack.child("decoder").children(recursive=True)
    assert any(f.path.endswith("cores.lock") for process in engine for f in process.open_files())
