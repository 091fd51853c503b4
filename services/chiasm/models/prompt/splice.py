"""Puts media layouts into a prompt and tokenises it whole, as the models' own processors do."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from chiasm.models.family import ChatFormat
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.wire.types import Layout, Run, UnitShape


@dataclass(frozen=True)
class PromptTokens:
    token_ids: list[int]
    spans: list[tuple[int, int]]  # each unit's offset and rows
    units: list[UnitShape] = field(default_factory=list)
    second_start: int | None = None  # in a pair of texts, the position of the second


def splice(
    text: str,
    layouts: Sequence[Layout],
    tokenizer: MarkingTokenizer,
    chat: ChatFormat,
    clips: Container[int] = (),
    *,
    add_special_tokens: bool = False,
) -> PromptTokens:
    """`text` is marked, with a placeholder for each layout. `clips` has the indices of videos."""
    # One placeholder stands for each unit while the text is tokenised.
    placeholder = tokenizer.mark(chat.placeholder)
    first, *rest = text.split(placeholder)
    pieces = [first]
    for layout, after in zip(layouts, rest, strict=True):
        pieces += [placeholder.join(map(tokenizer.mark, layout.texts)), after]
    short = tokenizer.encode("".join(pieces), add_special_tokens=add_special_tokens)

    tokens, position = PromptTokens([], []), 0
    placeholder_id = tokenizer.control_id(chat.placeholder)
    for index, layout in enumerate(layouts):
        row_id = (index in clips and chat.video_placeholder_id) or placeholder_id
        for unit in layout.units:
            found = short.index(placeholder_id, position)
            tokens.token_ids.extend(short[position:found])
            tokens.spans.append((len(tokens.token_ids), unit.num_rows))
            tokens.units.append(unit)
            for run in unit.splice.runs if unit.splice else [Run(row_id, unit.num_rows, True)]:
                tokens.token_ids.extend([run.token_id] * run.num_tokens)
            position = found + 1
    tokens.token_ids.extend(short[position:])
    return tokens
