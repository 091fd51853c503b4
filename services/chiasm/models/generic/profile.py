"""What vLLM has found out about a model, for the services that have no vLLM.

An encoder or a decoder makes the profile as it starts, and hands it out with the model's files.
"""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from chiasm.models.checkpoint.files import PROFILE, Checkpoint
from chiasm.models.family import UNIT, ChatFormat, Family, NativeFamily, published_tokenizer
from chiasm.models.generic.media import GenericRules
from chiasm.models.markup import ReasoningFormat
from chiasm.wire.types import TensorSpec, UnitShape


class Modality(BaseModel):
    """A kind of media that has passed the proof."""

    marker: str  # the text that vLLM's processor replaces; empty if it puts the item first
    max_items: int | None  # in a prompt
    loose_edges: bool  # white space at an item's edges is tokenised with its neighbours


class Parsers(BaseModel):
    """vLLM's parsers that the decoders run, by name."""

    tools: str = ""
    reasoning: str = ""
    reasoning_markers: tuple[str, str] | None = None


class Profile(BaseModel):
    architecture: str
    config_id: str = ""  # a hash of this, of the model's settings and of the libraries' versions
    vocab_size: int
    generates: bool = True  # unless the decoders are told to pool
    control_tokens: list[str]  # those that the tokenizer does not mark as special
    media: dict[str, Modality] = {}
    refused: dict[str, str] = {}  # why other kinds of media failed the proof
    kinds_mix: bool = True  # whether one prompt may hold several kinds
    options: dict[str, Any] = {}  # the processor's that a request may change, with their values
    sample_rate: int = 0
    parsers: Parsers = Parsers()


@dataclass(frozen=True)
class GenericFamily(Family):
    profile: Profile

    @property
    def vocab_size(self) -> int:
        return self.profile.vocab_size

    def embedding_spec(self, shape: UnitShape, dtype: str) -> TensorSpec:
        return TensorSpec(shape.num_rows, shape.splice.width if shape.splice else 0, dtype)


def load_generic(checkpoint: Checkpoint, known: NativeFamily | None) -> GenericFamily:
    profile = Profile.model_validate_json(checkpoint.read(PROFILE))
    return family_of(profile, checkpoint.chat_template() or "", known)


def family_of(profile: Profile, template: str, known: NativeFamily | None) -> GenericFamily:
    chat = known.chat if known else _parsed_by(profile.parsers, template)
    chat = replace(
        chat,
        placeholder=UNIT,
        placeholder_id=None,
        control_tokens=(*chat.control_tokens, *profile.control_tokens),
        markers={kind: modality.marker for kind, modality in profile.media.items()},
        video_markers=(),
        video_placeholder_id=None,
        tokenizer_file="tokenizer.json",
        tokenizer_json=published_tokenizer,
    )
    max_items = {kind: modality.max_items for kind, modality in profile.media.items()}
    rules = GenericRules(
        max_items, profile.refused, profile.options, profile.sample_rate, profile.kinds_mix
    )
    return GenericFamily(profile.architecture, rules, chat, profile)


def _parsed_by(parsers: Parsers, template: str) -> ChatFormat:
    markers = parsers.reasoning_markers
    if not parsers.reasoning and "</think>" in template:
        markers = ("<think>", "</think>")
    return ChatFormat(
        UNIT,
        None,
        reasoning=ReasoningFormat(*markers, on_own_lines=True) if markers else None,
        tool_parser=parsers.tools,
        reasoning_parser=parsers.reasoning,
    )
