"""Finds how each kind of media stands in a model's prompt, and proves it on test items.

The proof needs no weights. It uses the gateway's own template and splice, and vLLM's processor on
a whole prompt as their reference.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, takewhile
from typing import Any

from vllm.model_executor.model_loader import get_model_architecture

from chiasm.models.family import NativeFamily
from chiasm.models.generic.media import GenericRules
from chiasm.models.generic.profile import Modality, Profile, family_of
from chiasm.models.media import Clip
from chiasm.models.prompt.content import Message, Part, user_turn
from chiasm.models.prompt.jinja import compile_template
from chiasm.models.prompt.splice import splice
from chiasm.models.prompt.template import ChatTemplate
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.models.split.config import cause
from chiasm.models.split.processor import Item, Processor, row_mask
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
        layouts = [self.processor.process(Item.blank(s), modality).layout for s in shapes]
        items = [Item.noise(shape) for shape in shapes]
        if not layouts[0].num_rows:
            raise NotProved("an item has no rows")
        if self.processor.process(items[0], modality).layout != layouts[0]:
            raise NotProved("an item's tokens depend on its content, and not on its size alone")

        profile = self.profile.model_copy(update={"media": {kind: modality}})
        chat = family_of(profile, self.template, self.known).chat
        tokenizer = MarkingTokenizer(self.tokenizer_json, chat.control_tokens)
        template = ChatTemplate(self.template, chat, tokenizer, self.special_tokens)
        part = {"type": kind}
        parts: list[str | Part] = [part, " with\n", part] if len(items) > 1 else [part]
        conversations: list[Message] = [
            user_turn(part, "What is it?"),
            user_turn("Compare this ", *parts, " for me."),
        ]
        for conversation in conversations:
            text = template.render([conversation], {})
            count = text.count(template.placeholder)
            ours = splice(text, layouts[:count], tokenizer, chat)
            plain = tokenizer.unmark(text.replace(template.placeholder, modality.marker))
            theirs = self.processor.run(plain, items[:count])
            if ours.token_ids != list(theirs["prompt_token_ids"]):
                raise NotProved(
                    "a prompt that is spliced from items differs from the processor's own"
                )
            (places,) = theirs["mm_placeholders"].values()
            for place, (offset, _), unit in zip(places, ours.spans, ours.units, strict=True):
                assert unit.splice
                own = [run.takes_rows for run in unit.splice.runs for _ in range(run.num_tokens)]
                mask = row_mask(place, len(ours.token_ids))
                if mask[offset : offset + len(own)] != own or sum(mask) != unit.num_rows:
                    raise NotProved(
                        "an item's rows lie elsewhere than in the processor's own prompt"
                    )


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = zip(one, other, strict=False)
    return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
