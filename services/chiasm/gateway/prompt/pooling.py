"""The prompts of a pooling model: an input to embed, or a query with a document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from chiasm.gateway.prompt.conversation import Turn, check_media, render
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Media, Prompt
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.v1.peer_pb2 import PoolingModel

ROUTING_CHARS = 1024


@dataclass(frozen=True)
class Input:
    """Plain text, token ids, or turns that go through the chat template."""

    param: str  # its field in the client's request
    turns: Sequence[Turn] = ()
    is_plain: bool = False  # one turn of one text, which needs no template
    token_ids: list[int] | None = None

    @classmethod
    def of(cls, parts: Sequence[str | Media], param: str, *, is_plain: bool = False) -> "Input":
        return cls(param, [Turn("user", parts)], is_plain)

    @property
    def parts(self) -> list[str | Media]:
        return [part for turn in self.turns for part in turn.parts]


@dataclass(frozen=True)
class Writer:
    """Writes the prompts of one request."""

    model: ServedModel
    pooling: PoolingModel
    variables: Mapping[str, Any]  # for the template
    instruction: str | None
    add_special_tokens: bool | None
    keeps_end: bool  # whether truncation drops the start

    def alone(self, item: Input, budget: int | None) -> tuple[Prompt, int]:
        if item.token_ids is not None:
            ids = item.token_ids
            if budget is not None:
                ids = ids[max(0, len(ids) - budget) :] if self.keeps_end else ids[:budget]
            return Prompt(ids, routing_prefix=str(ids[:ROUTING_CHARS]), param=item.param), len(ids)
        (item,), num_tokens = self.shortened([item], budget)
        if item.is_plain and self.instruction is None:
            prompt = Prompt(self._text(item), add_special_tokens=True)
        else:
            first = [] if self.instruction is None else [Turn("system", [self.instruction])]
            prompt = render(self.model, [*first, *item.turns], self.variables)
        return self._finished(prompt, item.param), num_tokens

    def pair(self, query: Input, document: Input, budget: int | None) -> tuple[Prompt, int]:
        (query, document), num_tokens = self.shortened([query, document], budget)
        media = [part for part in (*query.parts, *document.parts) if isinstance(part, Media)]
        check_media(self.model, media)
        first, second = self._text(query), self._text(document)
        if template := self.model.score_template:
            given = {} if self.instruction is None else {"instruction": self.instruction}
            text = template.render(first, second, {**self.variables, **given})
            if text.count(self.model.template.placeholder) != len(media):
                raise InvalidRequest("This model's template leaves out media.", document.param)
            prompt = Prompt(text, media, page_break=self.model.template.page_break)
        elif self.pooling.needs_template or media or self.instruction is not None:
            raise InvalidRequest(
                "For this, the server needs the reranker's own template as --chat-template.",
                "instruction" if self.instruction else document.param,
            )
        elif self.pooling.takes_pairs:
            prompt = Prompt(first, second=second)
        else:
            prompt = Prompt(first + second)
        return self._finished(replace(prompt, add_special_tokens=True), document.param), num_tokens

    def shortened(self, items: Sequence[Input], budget: int | None) -> tuple[list[Input], int]:
        """Cuts the longest texts first, until all together have at most `budget` tokens."""
        if budget is None:
            return list(items), 0
        texts = [part for item in items for part in item.parts if isinstance(part, str)]
        sizes = [self._cut(text, budget)[1] for text in texts]
        shares, left = {}, budget
        for rank, index in enumerate(sorted(range(len(texts)), key=sizes.__getitem__)):
            shares[index] = min(sizes[index], left // (len(texts) - rank))
            left -= shares[index]
        cut = (
            self._cut(text, shares[index] if shares[index] < sizes[index] else budget)[0]
            for index, text in enumerate(texts)
        )

        def with_cut_texts(turn: Turn) -> Turn:
            return replace(turn, parts=[next(cut) if isinstance(p, str) else p for p in turn.parts])

        return [replace(i, turns=list(map(with_cut_texts, i.turns))) for i in items], budget - left

    def _cut(self, text: str, num_tokens: int) -> tuple[str, int]:
        return self.model.tokenizer.cut(text, num_tokens, keep_end=self.keeps_end)

    def _text(self, item: Input) -> str:
        """Its parts as one marked text, with an image as the chat template would write it."""
        template = self.model.template
        before, after = template.around_image
        pieces = []
        for part in item.parts:
            if isinstance(part, Media) and part.kind not in ("image", "document"):
                raise InvalidRequest(f"{part.param}: A reranker takes no {part.kind}.", part.param)
            is_text = isinstance(part, str)
            pieces.append(str(part) if is_text else before + template.placeholder + after)
        text = template.without_markers("".join(pieces))
        return text.lower() if self.pooling.lowercases else text

    def _finished(self, prompt: Prompt, param: str) -> Prompt:
        """Inputs spread over the decoders, and each goes to the same one whatever the query."""
        is_set = self.add_special_tokens is not None
        return replace(
            prompt,
            param=param,
            routing_prefix=""
            if prompt.media
            else str(prompt.second or prompt.content)[-ROUTING_CHARS:],
            prefix_has_media=bool(prompt.media),
            add_special_tokens=bool(
                self.add_special_tokens if is_set else prompt.add_special_tokens
            ),
        )
