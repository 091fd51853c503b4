"""The requests. Each depends only on the plan, its number and its conversation's answers."""

import random
from collections.abc import Sequence
from typing import Any, TypeAlias

from chiasm_loadtest import pictures
from chiasm_loadtest.plan import LoadSpec, Scenario

Message: TypeAlias = dict[str, Any]

SUBJECTS = ("colours", "shapes", "layout", "mood", "details", "edges", "contrast", "balance")


def has_media(plan: LoadSpec, conversation: int) -> bool:
    return plan.scenario != Scenario.TEXT and not (
        plan.scenario == Scenario.MIXED and conversation % 2
    )


def messages(plan: LoadSpec, conversation: int, answers: Sequence[str]) -> list[Message]:
    """The messages of a conversation's next request, given the answers so far."""
    history: list[Message] = []
    for turn, answer in enumerate(answers):
        # An agent shows only its latest screen, unless the server is to drop the old ones.
        is_stale = plan.scenario == Scenario.SCREENSHOTS and not plan.truncate
        history.append(_question(plan, conversation, turn, with_media=not is_stale))
        history.append({"role": "assistant", "content": answer})
    return [*history, _question(plan, conversation, len(answers))]


def new_item(plan: LoadSpec, conversation: int, turn: int) -> Message:
    """What a turn adds to a stored conversation, in the responses API's form."""
    *media, text = _question(plan, conversation, turn)["content"]
    parts = [
        {
            "type": f"input_{part['type'].removesuffix('_url')}",
            part["type"]: part[part["type"]]["url"],
            "detail": plan.detail,
        }
        for part in media
    ]
    return {"role": "user", "content": [*parts, text | {"type": "input_text"}]}


def _question(plan: LoadSpec, conversation: int, turn: int, *, with_media: bool = True) -> Message:
    """An agent shows a screen at every turn. Everyone else shows their pictures at the start."""
    rng = random.Random(f"{plan.seed} question {conversation} {turn}")
    text = f"Question {rng.randrange(10**6)}: describe the {rng.choice(SUBJECTS)}."
    shows = with_media and (not turn or plan.scenario == Scenario.SCREENSHOTS)
    media = _media(plan, conversation, turn) if shows else []
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def _media(plan: LoadSpec, conversation: int, turn: int) -> list[dict[str, Any]]:
    if not has_media(plan, conversation):
        return []
    kind = "video_url" if plan.scenario == Scenario.VIDEO else "image_url"
    slots = range(conversation * plan.images, (conversation + 1) * plan.images)
    return [
        {"type": kind, kind: {"url": _url(plan, s, turn), "detail": plan.detail}} for s in slots
    ]


def _url(plan: LoadSpec, slot: int, turn: int) -> str:
    seed, size = f"{plan.seed} {plan.scenario} {slot}", plan.image_size
    match plan.scenario:
        case Scenario.REPEATS:
            return pictures.photo(f"{plan.seed} repeats {_repeated(plan, slot)}", size)
        case Scenario.SCREENSHOTS:
            return pictures.screenshot(seed, size, turn)
        case Scenario.DOCUMENTS:
            return pictures.page(seed, size)
        case Scenario.VIDEO:
            return pictures.clip(seed, size)
        case Scenario.SOAK:
            return pictures.noise(seed, size)
        case Scenario.FOLDER:
            order = random.Random(plan.seed).sample(plan.files, len(plan.files))
            return pictures.from_file(order[slot % len(order)])
    return pictures.photo(seed, size)


def _repeated(plan: LoadSpec, slot: int) -> int:
    """Which picture a slot shows. New ones come evenly spaced, so that the share is exact."""

    def num_pictures(num_slots: int) -> int:
        if num_slots == 0:
            return 0
        return 1 + int((num_slots - 1) * (1 - plan.repeat_share) + 1e-9)  # 1e-9 absorbs rounding

    known = num_pictures(slot)
    if num_pictures(slot + 1) > known:
        return known
    return random.Random(f"{plan.seed} repeat {slot}").randrange(known)
