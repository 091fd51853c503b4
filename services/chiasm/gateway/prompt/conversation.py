"""A conversation, whichever route it came by, and the prompt that it becomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from chiasm.errors import InvalidRequest
from chiasm.gateway.job import Media, Prompt
from chiasm.gateway.model import ServedModel

MAX_OPENING_CHARS = 65536


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | Media]


def render(model: ServedModel, turns: Sequence[Turn], variables: Mapping[str, Any]) -> Prompt:
    media = [part for turn in turns for part in turn.parts if isinstance(part, Media)]
    if len(media) > (most := model.options.max_images):
        raise InvalidRequest(
            f"The request has {len(media)} images; the limit is {most}.",
            media[most].param,
            "too_many_images",
        )
    text = model.template.render([_message(turn) for turn in turns], variables)
    if text.count(model.template.placeholder) != len(media):
        raise InvalidRequest(
            "This model's chat template leaves out media in some roles. Put it in a user message.",
            "messages",
        )
    opening, opens_with_media = _opening(turns)
    return Prompt(text, media, opening=opening, opens_with_media=opens_with_media)


def _message(turn: Turn) -> dict[str, Any]:
    """Content is always a list, so a string and one text part give the same prompt."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
        for part in turn.parts or [""]
    ]
    return {"role": turn.role, "content": content}


def _opening(turns: Sequence[Turn]) -> tuple[str, bool]:
    """The text up to the first image or the end of the first user turn, and which it was."""
    text = ""
    for turn in turns:
        for part in turn.parts:
            if isinstance(part, Media):
                return text, True
            text = (text + part[-MAX_OPENING_CHARS:])[-MAX_OPENING_CHARS:]
        if turn.role == "user":
            break
    return text, False
