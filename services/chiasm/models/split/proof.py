"""Finds how each kind of media stands in a model's prompt, and proves it on test items.

The proof needs no weights. It uses the gateway's own template and splice, and vLLM's processor on
a whole prompt as their reference.

For each kind it checks that a marker in the prompt stands for an item, that an item's tokens depend
on its size alone, that the spliced prompt equals the processor's, and that what the tower gets for
an item does not depend on the others. As it starts, an encoder also checks that the tower gives a
row of the language model's width for each place.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, takewhile
from typing import Any

import torch
from vllm.model_executor.model_loader import get_model_architecture

from chiasm.models.family import NativeFamily
from chiasm.models.generic.media import GenericRules, kind_of
from chiasm.models.generic.profile import Modality, Profile, family_of
from chiasm.models.media import Clip
from chiasm.models.prompt.content import Message, Part, user_turn
from chiasm.models.prompt.jinja import compile_template
from chiasm.models.prompt.splice import splice
from chiasm.models.prompt.template import ChatTemplate
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.models.split.config import cause
from chiasm.models.split.processor import Item, Processor, row_mask
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import UnitShape

# For a checkpoint without a template. The operator then gives the gateway one.
PLAIN_TEMPLATE = "{% for turn in messages %}{{ turn.content }}{% endfor %}"


class NotProved(ValueError):
    pass


def trial_shapes(kind: str, rate: int) -> list[UnitShape]:
    """Two units of different sizes. The first is a strip, which makes few tiles."""
    rules = GenericRules({}, {}, {}, rate)
    if kind == "image":
        layouts = [rules.plan_image(size).layout for size in ((420, 110), (150, 230))]
    elif kind == "video":
        clips = (Clip((160, 96), 4, 2), Clip((96, 130), 6, 2))
        layouts = [rules.plan_video(clip).layout for clip in clips]
    else:
        layouts = [rules.plan_audio(int(seconds * rate)) for seconds in (1.5, 2.3)]
    return [layout.units[0] for layout in layouts]


@dataclass(frozen=True)
class Proof:
    processor: Processor
    profile: Profile  # so far, without media
    template: str
    tokenizer_json: str
    special_tokens: dict[str, str]
    known: NativeFamily | None

    def modality(self, kind: str) -> Modality:
        """The first way to write this kind that passes for two items, or else for one. Raises
        NotProved with the reason why the likeliest way fails."""
        problems: list[str] = []
        limits = dict.fromkeys([self.processor.limits[kind], 1])
        markers = dict.fromkeys(self._markers(kind))
        for limit, marker, loose_edges in product(limits, markers, (True, False)):
            modality = Modality(marker=marker, max_items=limit, loose_edges=loose_edges)
            try:
                self._prove(kind, modality)
                return modality
            except Exception as error:  # processors raise nearly anything
                problems.append(cause(error))
        raise NotProved(problems[0])

    def _markers(self, kind: str) -> Iterator[str]:
        """What the template writes for an item, and then what vLLM's class would write."""
        with suppress(Exception):  # the template takes no parts
            yield from self._written_for(kind)
        with suppress(Exception):
            model_class, _ = get_model_architecture(self.processor.info.ctx.model_config)
            yield model_class.get_placeholder_str(kind, 1).strip()
        with suppress(Exception):
            yield self.processor.dummy_text(kind).strip()
        yield ""

    def _written_for(self, kind: str) -> Iterator[str]:
        template = compile_template(self.template)
        added = sorted(filter(str.strip, self.processor.tokenizer.get_added_vocab()), key=len)
        added_token = "|".join(map(re.escape, added[::-1]))

        def pieces(*parts: Any) -> list[str]:
            text = template.render(self.special_tokens, messages=[user_turn(*parts)])
            if "'type'" in text:
                raise ValueError
            return re.findall(f"{added_token}|.", text, re.DOTALL)

        plain, written = pieces("\u16a0"), pieces({"type": kind}, "\u16a0")
        start = _common_length(plain, written)
        written = written[start : len(written) - _common_length(plain[start:][::-1], written[::-1])]
        if places := [index for index, piece in enumerate(written) if piece in added]:
            yield "".join(written[places[0] : places[-1] + 1])
        if whole := "".join(written).strip():
            yield whole

    def _prove(self, kind: str, modality: Modality) -> None:
        shapes = trial_shapes(kind, self.profile.sample_rate)[: modality.max_items]
        blank = self.processor.process(Item.blank(shapes[0]), modality).layout
        items = [Item.noise(shape) for shape in shapes]
        if not blank.num_rows:
            raise NotProved("an item has no rows")
        if self.processor.process(items[0], modality).layout != blank:
            raise NotProved("an item's tokens depend on its content, and not on its size alone")

        media, part = {kind: modality}, {"type": kind}
        parts: list[str | Part] = [part, " with\n", part] if len(items) > 1 else [part]
        self._prove_prompt(media, user_turn(part, "What is it?"), items[:1])
        turn = user_turn("Compare this ", *parts, " for me.")
        self._prove_prompt(media, turn, items)
        if len(items) > 1:  # of one size, since a processor pads the smaller of two
            self._prove_prompt(media, turn, [Item.blank(shapes[0]), items[0]], compare_tensors=True)

    def kinds_mix(self) -> bool:
        """Whether the kinds of media that have passed alone also pass in one prompt."""
        media, rate = self.profile.media, self.profile.sample_rate
        try:
            for kinds in ([*media], [*media][::-1]):
                turn = user_turn(*(part for kind in kinds for part in ({"type": kind}, " and ")))
                items = [Item.noise(trial_shapes(kind, rate)[0]) for kind in kinds]
                with suppress(InvalidRequest):  # the template takes only the other order
                    self._prove_prompt(media, turn, items, compare_tensors=True)
        except Exception:  # processors raise nearly anything
            return False
        return True

    def _prove_prompt(
        self,
        media: dict[str, Modality],
        turn: Message,
        items: Sequence[Item],
        *,
        compare_tensors: bool = False,
    ) -> None:
        """Splices the turn from items that were each processed alone."""
        profile = self.profile.model_copy(update={"media": media})
        chat = family_of(profile, self.template, self.known).chat
        tokenizer = MarkingTokenizer(self.tokenizer_json, chat.control_tokens)
        template = ChatTemplate(self.template, chat, tokenizer, self.special_tokens)
        alone = [self.processor.process(item, media[kind_of(item.shape)]) for item in items]
        text = template.render([turn], {})
        ours = splice(text, [item.layout for item in alone], tokenizer, chat)
        for item in items:
            text = text.replace(template.placeholder, media[kind_of(item.shape)].marker, 1)
        theirs = self.processor.run(tokenizer.unmark(text), items)
        if ours.token_ids != list(theirs["prompt_token_ids"]):
            raise NotProved("a prompt that is spliced from items differs from the processor's own")

        found = [
            pair
            for name, places in theirs["mm_placeholders"].items()
            for pair in zip(places, theirs["mm_kwargs"][name], strict=True)
        ]
        found.sort(key=lambda pair: pair[0].offset)
        for (place, tensors), (offset, _), lone in zip(found, ours.spans, alone, strict=True):
            (unit,) = lone.layout.units
            assert unit.splice
            own = [run.takes_rows for run in unit.splice.runs for _ in range(run.num_tokens)]
            mask = row_mask(place, len(ours.token_ids))
            if mask[offset : offset + len(own)] != own or sum(mask) != unit.num_rows:
                raise NotProved("an item's rows lie elsewhere than in the processor's own prompt")
            if compare_tensors and not _are_close(tensors.get_data(), lone.tensors.get_data()):
                raise NotProved("what the tower gets for an item depends on the other items")


def _are_close(one: Any, other: Any) -> bool:
    """Processors round a batch otherwise than a single item."""
    if isinstance(one, dict):
        return all(_are_close(value, other.get(name)) for name, value in one.items())
    if isinstance(one, list | tuple) and len(one) == len(other):
        return all(map(_are_close, one, other))
    if isinstance(one, torch.Tensor):
        return one.shape == other.shape and torch.allclose(one, other, atol=1e-4)
    return bool(one == other)


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = zip(one, other, strict=False)
    return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
