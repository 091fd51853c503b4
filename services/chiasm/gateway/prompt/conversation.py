"""A conversation, whichever route it came by, and the prompt that it becomes."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

from pydantic_core import from_json

from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Media, Prompt
from chiasm.gateway.result import ToolCall
from chiasm.models.media import Kind
from chiasm.runtime.errors import InvalidRequest

MAX_ROUTING_PREFIX_CHARS = 65536


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[str | Media]
    name: str | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""


def render(
    model: ServedModel,
    turns: Sequence[Turn],
    variables: Mapping[str, Any],
    *,
    continuing: bool = False,
) -> Prompt:
    """Renders the chat template. `continuing` leaves the last turn open for the model to extend."""
    if model.template.one_system_turn:
        turns = _with_one_system_turn(turns)
    if not model.template.takes_system_turns:
        turns = [replace(turn, role="user") if turn.role == "system" else turn for turn in turns]
    if model.template.needs_alternation or not model.template.takes_system_turns:
        turns = _with_users_joined(turns)
    if model.template.needs_a_user and not any(turn.role == "user" for turn in turns):
        first = int(turns[0].role == "system")  # an agent has trimmed its history
        turns = [*turns[:first], Turn("user", []), *turns[first:]]
    media = _media(turns)
    check_media(model, media)
    messages = [_message(model, turn) for turn in turns]
    if continuing:
        # Cut the text at a random sentinel, which drops whatever closes the last turn.
        end = secrets.token_hex(16)
        parts = messages[-1]["content"]
        last_text = parts.pop()["text"] if parts and parts[-1]["type"] == "text" else ""
        parts.append(_part(model, last_text + end))
        text = model.template.render(messages, variables).partition(end)[0]
    else:
        text = model.template.render(messages, variables)
    if text.count(model.template.placeholder) != len(media):
        raise InvalidRequest(
            "This model's chat template leaves out media in some roles. Put it in a user message.",
            "messages",
        )
    routing_prefix, prefix_has_media = _routing_prefix(turns)
    return Prompt(
        text,
        media,
        routing_prefix=routing_prefix,
        prefix_has_media=prefix_has_media,
        page_break=model.template.page_break,
    )


def with_system_text(turns: Sequence[Turn], text: str) -> list[Turn]:
    """Adds text to the system message that opens the conversation, or opens it with one."""
    if turns[0].role == "system":
        return [replace(turns[0], parts=[*turns[0].parts, f"\n\n{text}"]), *turns[1:]]
    return [Turn("system", [text]), *turns]


def _with_one_system_turn(turns: Sequence[Turn]) -> Sequence[Turn]:
    """Merges the leading system turns, since clients often send a system and a developer one. A
    later one becomes a user's, and keeps its place so that the prefix cache still serves."""
    leading = list(takewhile(lambda turn: turn.role == "system", turns))
    rest = [replace(t, role="user") if t.role == "system" else t for t in turns[len(leading) :]]
    if len(leading) < 2:
        return [*leading, *rest]
    parts = [part for turn in leading for part in ("\n\n", *turn.parts)]
    return [Turn("system", parts[1:]), *rest]


def _with_users_joined(turns: Sequence[Turn]) -> Sequence[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        if joined and joined[-1].role == turn.role == "user":
            joined[-1] = replace(joined[-1], parts=[*joined[-1].parts, "\n\n", *turn.parts])
        else:
            joined.append(turn)
    return joined


def _media(turns: Sequence[Turn]) -> tuple[Media, ...]:
    # A final assistant turn is to be continued, so it does not count as an answer.
    answers = [index for index, turn in enumerate(turns[:-1]) if turn.role == "assistant"]
    last_answer = max(answers, default=0)
    return tuple(
        replace(part, answered=index < last_answer)
        for index, turn in enumerate(turns)
        for part in turn.parts
        if isinstance(part, Media)
    )


def check_media(model: ServedModel, media: Sequence[Media]) -> None:
    options = model.options
    limits: dict[Kind, int] = {
        "image": options.max_images,
        "video": options.max_videos,
        "audio": options.max_audios,
    }
    for kind, limit in limits.items():
        params = [item.param for item in media if _shown_as(item) == kind]
        try:
            model.family.media.check_count(kind, len(params))
        except InvalidRequest as error:
            raise error.at(params[0]) from None
        if len(params) > limit:
            raise InvalidRequest(
                f"The request has {len(params)} {kind}s; the limit is {limit}.",
                params[limit],
                f"too_many_{kind}s",
            )


def _message(model: ServedModel, turn: Turn) -> dict[str, Any]:
    """A turn as the template takes it. Content is always a list, so a string and one text part give
    the same prompt."""
    calls = [_call(model, call) for call in turn.tool_calls]
    optional = {
        "name": turn.name,
        "reasoning": turn.reasoning,
        "reasoning_content": turn.reasoning,
        "tool_calls": calls,
        "tool_call_id": turn.tool_call_id,
    }
    content = [_part(model, part) for part in turn.parts or [""]]
    if calls and not any(turn.parts) and _wants_objects(model):
        # Given an empty text part, the template would write a separator before the calls.
        content = []
    return {"role": turn.role, "content": content} | {k: v for k, v in optional.items() if v}


def _wants_objects(model: ServedModel) -> bool:
    tools = model.family.chat.tools
    return tools.history_as_objects if tools else bool(model.family.chat.tool_parser)


def _call(model: ServedModel, call: ToolCall) -> dict[str, Any]:
    arguments = _as_object(call.arguments) if _wants_objects(model) else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _as_object(arguments: str) -> dict[str, Any]:
    """As much as can be read, since the token limit may have cut the call off."""
    with suppress(ValueError):
        read = from_json(arguments.strip() or "{}", allow_partial="trailing-strings")
        if isinstance(read, dict):
            return read
    return {"arguments": arguments}


def _part(model: ServedModel, part: str | Media) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    chat = model.family.chat
    if part.kind == "video" and not (chat.video_markers or chat.markers):
        return {"type": "text", "text": model.template.placeholder}
    return {"type": _shown_as(part)}


def _shown_as(item: Media) -> Kind:
    return "image" if item.kind == "document" else item.kind


def _routing_prefix(turns: Sequence[Turn]) -> tuple[str, bool]:
    """The conversation's prefix for routing, and whether media follows it. It ends at the first
    media item, or with the first user turn."""
    text = ""
    for turn in turns:
        for part in turn.parts:
            if isinstance(part, Media):
                return text, True
            text = (text + part[-MAX_ROUTING_PREFIX_CHARS:])[-MAX_ROUTING_PREFIX_CHARS:]
        if turn.role == "user":
            break
    return text, False
