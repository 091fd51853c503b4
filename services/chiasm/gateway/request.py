"""What an API asks of the pipeline: a `Job`, and its parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from chiasm.models.markup import ReasoningFormat, ToolFormat
from chiasm.wire.v1.decoder_pb2 import PoolingOptions, Sampling


@dataclass(frozen=True)
class Media:
    kind: Literal["image", "video", "document", "audio"]
    url: str
    low_detail: bool
    param: str  # its field in the client's request, for error messages
    answered: bool = False  # an assistant turn follows it
    pages: str = ""  # as in "1-3,7"; empty for all
    options: Mapping[str, Any] = field(default_factory=dict)  # on top of the prompt's
    file_id: str = ""  # in place of a URL
    filename: str = ""


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]  # marked text with one placeholder for each item, or token ids
    media: Sequence[Media] = ()
    media_options: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str = ""
    # The prefix that later turns of the conversation share, by which they are routed to one
    # decoder: this text, and the first media item if `prefix_has_media`.
    routing_prefix: str = ""
    prefix_has_media: bool = False
    add_special_tokens: bool = False
    param: str = "messages"
    page_break: str = ""  # what the template writes between two images
    numbered_page_break: str = ""  # the same with "{page}" in it, if documents' pages are labelled
    second: str | None = None  # with this, `content` is the first text of a tokenizer's pair


@dataclass(frozen=True)
class SamplingParams:
    """An immutable form of the Sampling message. decoder.proto explains the fields."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None
    structural_tag: str = ""
    thinking_token_budget: int | None = None

    def message(self) -> Sampling:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["logit_bias"] = dict(self.logit_bias)
        return Sampling(**values)


@dataclass(frozen=True)
class OutputRules:
    """How generated text is ended, and split into reasoning, content and tool calls."""

    stop: Sequence[str] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    end_texts: Sequence[str] = ()  # the model's own end markers
    reasoning: ReasoningFormat | None = None
    starts_thinking: bool = False  # the prompt ends with the marker that opens reasoning
    tools: ToolFormat | None = None
    parallel_calls: bool = True
    tool_schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by tool
    parser_json: str = ""  # if set, the decoder splits the text, as decoder.proto explains


@dataclass(frozen=True)
class Job:
    """A request, whichever API it came by. Nothing changes it once it has been parsed."""

    prompt: Prompt
    sampling: SamplingParams
    output: OutputRules
    num_choices: int = 1
    model: str = ""  # the name that was asked for, which may be an adapter's
    # If true, a token limit beyond the context is no error: the answer ends with the context.
    clamp_max_tokens: bool = False
    ignored: Sequence[str] = ()  # the request's hints that this model cannot use


@dataclass(frozen=True)
class PoolJob:
    """One input to embed, or one pair to score."""

    # Given the most tokens that its texts may have, or None for all, returns the prompt and how
    # many they have. The media is always the same.
    write: Callable[[int | None], tuple[Prompt, int]]
    options: PoolingOptions
    model: str = ""
    param: str = "input"  # its field in the client's request
    truncate_to: int | None = None  # None refuses a prompt that is too long
    is_long: bool = False  # whether `write` should run in a thread
