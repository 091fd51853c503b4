"""Puts media layouts into a prompt and tokenises it whole, as the models' own processors do."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from chiasm.gateway.prompt.tokenizer import MarkingTokenizer
from chiasm.gateway.request import Prompt
from chiasm.models.family import ChatFormat
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Layout, UnitShape


@dataclass(frozen=True)
class PromptTokens:
    token_ids: list[int]
    spans: list[tuple[int, int]]  # each unit's offset and rows
    units: list[UnitShape] = field(default_factory=list)


def tokenize(
    prompt: Prompt,
    layouts: Sequence[Layout],
    tokenizer: MarkingTokenizer,
    chat: ChatFormat,
    context: int,
) -> PromptTokens:
    if not isinstance(prompt.content, str):
        return PromptTokens(prompt.content, [])
    if tokenizer.surely_exceeds(prompt.content, context):
        raise too_long(prompt, context, f"the prompt has over {2 * context}")
    if not layouts:
        ids = tokenizer.encode(prompt.content, add_special_tokens=prompt.add_special_tokens)
        return PromptTokens(ids, [])

    # One placeholder stands for each unit while the text is tokenised.
    placeholder = tokenizer.mark(chat.placeholder)
    first, *rest = prompt.content.split(placeholder)
    pieces = [first]
    for layout, text in zip(layouts, rest, strict=True):
        pieces += [placeholder.join(map(tokenizer.mark, layout.texts)), text]
    short = tokenizer.encode("".join(pieces), add_special_tokens=prompt.add_special_tokens)

    token_ids: list[int] = []
    spans = []
    position = 0
    units = [unit for layout in layouts for unit in layout.units]
    clips = {index for index, item in enumerate(prompt.media) if item.kind == "video"}
    in_clip = [index in clips for index, layout in enumerate(layouts) for _ in layout.units]
    for unit, is_video in zip(units, in_clip, strict=True):
        row_id = (is_video and chat.video_placeholder_id) or chat.placeholder_id
        found = short.index(chat.placeholder_id, position)
        token_ids += short[position:found]
        spans.append((len(token_ids), unit.num_rows))
        token_ids += [row_id] * unit.num_rows
        position = found + 1
    return PromptTokens(token_ids + short[position:], spans, units)


def check_fit(prompt: Prompt, tokens: PromptTokens, wanted: int, context: int) -> None:
    """Raises InvalidRequest unless the prompt and `wanted` answer tokens fit in the context."""
    if not tokens.token_ids:
        raise InvalidRequest("The prompt is empty.", prompt.param)
    if len(tokens.token_ids) + wanted > context:
        media = sum(num_rows for _, num_rows in tokens.spans)
        raise too_long(
            prompt,
            context,
            f"the request needs {len(tokens.token_ids) + wanted}: {len(tokens.token_ids)} "
            f"in the prompt ({media} of them for media) and {wanted} for the answer",
        )


def too_long(prompt: Prompt, context: int, but: str) -> InvalidRequest:
    return InvalidRequest(
        f"This model's maximum context length is {context} tokens, but {but}.",
        prompt.param,
        "context_length_exceeded",
    )
