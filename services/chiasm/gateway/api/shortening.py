"""A request's conversation, shortened as far as it asks and needs."""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from chiasm.gateway.api.controls import ChatFields
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.context import RequestContext
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt import history
from chiasm.gateway.prompt.chat_spec import ChatSpec
from chiasm.gateway.prompt.conversation import Turn, check_media
from chiasm.gateway.prompt.history import Edits, Shortened, Sizes
from chiasm.gateway.request import Media, Prompt
from chiasm.runtime.errors import InvalidRequest

SAMPLE_CHARS = 8192  # a longer text's tokens are counted from this much of it
TEMPLATE_TOKENS = 32  # for what a template writes once
# An estimate may be too low, so these shares of the room are tried in turn.
SHARES = (1, 1, 0.9, 0.75, 0.5, 0.25, 0)
TOO_MUCH = ("context_length_exceeded", "too_many_images", "too_many_videos", "too_many_audios")


async def conversation_of(
    request: ChatFields, pipeline: Pipeline, responder: Responder
) -> tuple[ChatSpec, Shortened]:
    spec = await responder.work_on_body(request.conversation, pipeline.model)
    shortened = Shortened(spec.turns)
    if (edits := request.edits()) != Edits():
        shortened = await _Shortener(request, spec, edits, pipeline, responder.ctx).run()
        responder.ctx.num_dropped_turns = shortened.num_dropped
    return replace(spec, turns=shortened.turns), shortened


class _Measured:
    """The sizes of the latest media. Earlier items are taken to be like those of their kind."""

    def __init__(self) -> None:
        self._by_kind: dict[str, dict[int, int]] = {}  # and then by the item's id

    def add(self, item: Media, size: int) -> None:
        self._by_kind.setdefault(item.kind, {})[id(item)] = size

    def guessing(self, pick: Callable[[Iterable[int]], int]) -> Callable[[Media], int]:
        guesses = {kind: pick(sizes.values()) for kind, sizes in self._by_kind.items()}
        known = {key: size for sizes in self._by_kind.values() for key, size in sizes.items()}
        return lambda item: known.get(id(item), guesses.get(item.kind, 0))


class _Shortener:
    def __init__(
        self,
        request: ChatFields,
        spec: ChatSpec,
        edits: Edits,
        pipeline: Pipeline,
        ctx: RequestContext,
    ) -> None:
        self._request, self._spec, self._edits = request, spec, edits
        self._pipeline, self._model, self._ctx = pipeline, pipeline.model, ctx
        context = pipeline.longest_context().max_model_len
        self._room = context - request.answer_room(context)
        tokenizer = self._model.tokenizer

        @cache
        def count(text: str) -> int:
            sample = text[:SAMPLE_CHARS]
            return len(tokenizer.encode(sample)) * len(text) // len(sample) if text else 0

        self._sizes = Sizes(count)

    async def run(self) -> Shortened:
        # Media that would go even if it took no room is never opened.
        shortened = await asyncio.to_thread(self._edit, self._room, self._edits)
        if not (self._edits.truncates or self._edits.clearing):
            return shortened
        measured = await self._measure(shortened.turns, history.KEPT_MEDIA)
        if self._edits.truncates:
            self._sizes = replace(self._sizes, of_media=measured.guessing(min))
            whole = await asyncio.to_thread(self._whole_if_it_may_fit)
            if whole and await self._fits(whole.turns):
                return whole
        too_long = None
        for share in SHARES:
            self._sizes = replace(self._sizes, of_media=measured.guessing(max))
            shortened = await asyncio.to_thread(self._edit, int(share * self._room), self._edits)
            if shortened != too_long and await self._fits(shortened.turns):
                break
            if not too_long:  # earlier media may be larger than the latest
                measured = await self._measure(shortened.turns, self._model.options.max_images)
            too_long = shortened
        return shortened

    def _edit(self, room: int, edits: Edits) -> Shortened:
        spec, sizes, result = self._spec, self._sizes, Shortened(self._spec.turns)
        shown = [json.dumps(tool.declaration, ensure_ascii=False) for tool in spec.tools]
        shown.append(json.dumps(spec.answer_format, ensure_ascii=False))
        fixed = TEMPLATE_TOKENS + sum(map(sizes.of_text, shown))
        if edits.kept_thinking_turns:
            turns, cleared = history.without_thinking(spec.turns, edits.kept_thinking_turns, sizes)
            result = replace(result, turns=turns, thinking=cleared)
        if edits.clearing:
            turns, cleared = history.with_results_cleared(
                result.turns, edits.clearing, sizes, fixed, room
            )
            result = replace(result, turns=turns, tool_uses=cleared)
        if edits.truncates:
            max_media = self._model.options.max_images
            turns = history.truncated(result.turns, sizes, room - fixed, max_media)
            result = replace(result, turns=turns, num_dropped=len(result.turns) - len(turns))
        return result

    def _whole_if_it_may_fit(self) -> Shortened | None:
        """By the lowest estimate. Many templates leave out earlier reasoning."""
        whole = self._edit(self._room, replace(self._edits, truncates=False))
        bare = replace(self._sizes, of_markup=0)
        least = sum(bare.of(replace(turn, reasoning="")) for turn in whole.turns)
        return whole if least <= self._room else None

    async def _measure(self, turns: Sequence[Turn], count: int) -> _Measured:
        latest, measured = history.media_of(turns)[-max(1, count) :], _Measured()
        for item in latest:
            check_media(self._model, [item])
        prompt = Prompt("", latest, page_break=self._model.template.page_break)
        layouts = await self._pipeline.layouts(self._request.completed_prompt(prompt), self._ctx)
        for item, layout in zip(latest, layouts, strict=True):
            texts = ("".join(layout.texts), layout.file_text)
            measured.add(item, layout.num_rows + sum(map(self._sizes.of_text, texts)))
        return measured

    async def _fits(self, turns: Sequence[Turn]) -> bool:
        try:
            prompt = await asyncio.to_thread(replace(self._spec, turns=turns).prompt, self._model)
            prompt = self._request.completed_prompt(prompt)
            return len(await self._pipeline.token_ids(prompt, self._ctx)) <= self._room
        except InvalidRequest as error:
            if error.code not in TOO_MUCH:
                raise
            return False
