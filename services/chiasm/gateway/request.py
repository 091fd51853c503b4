"""What the routes ask of the pipeline, and what they get back."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from chiasm.gateway import metrics
from chiasm.gateway.sampling import SamplingParams
from chiasm.gateway.tenants import Tenant
from chiasm.models.markup import ReasoningFormat, ToolFormat
from chiasm.runtime.budget import Lease

VALUES_PER_LOGPROB = 10  # roughly: its token, its number and the list of its bytes


@dataclass(frozen=True)
class Media:
    kind: Literal["image", "video", "document"]
    url: str
    low_detail: bool
    param: str  # its field in the client's request, for error messages
    answered: bool = False  # an assistant turn follows it
    pages: str = ""  # as in "1-3,7"; empty for all
    options: Mapping[str, Any] = field(default_factory=dict)  # on top of the prompt's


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


@dataclass
class RequestContext:
    """The context of one HTTP request: its tenant, the memory it holds, its timings and usage."""

    held_bytes: Lease
    arrived: float = field(default_factory=time.perf_counter)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    # Each stage's time without queueing.
    work_seconds: dict[str, float] = field(default_factory=dict)
    num_cached_units: int = 0
    num_encoded_units: int = 0
    num_inline_units: int = 0  # units sent to the decoder through the gateway
    wants_inline: bool = False  # the client asked for every unit to go inline, bypassing Redis
    ignored: Sequence[str] = ()  # the request's hints that this model cannot use
    unenforced: Sequence[str] = ()  # schema keywords that the grammar does not enforce
    tenant: Tenant = field(default_factory=Tenant)
    results: dict[object, "Result"] = field(default_factory=dict)  # each prompt's result so far

    def spent(self, stage: str, seconds: float) -> None:
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + seconds
        metrics.STAGE_SECONDS.labels(stage).observe(seconds)


@dataclass(frozen=True)
class ScoredToken:
    """A token with its log-probability, and the likeliest alternatives."""

    data: bytes
    logprob: float
    alternatives: Sequence["ScoredToken"] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True)
class ToolCall:
    """A call, or a piece of one. Only its first piece has the id and the name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


@dataclass
class Output:
    """One choice's output: either a delta of a stream, or the whole."""

    index: int
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    finish_reason: str | None = None
    stop_string: str = ""  # the stop string that ended the choice, if any

    def add_call(self, piece: ToolCall) -> None:
        if self.tool_calls and (last := self.tool_calls[-1]).index == piece.index:
            self.tool_calls[-1] = replace(last, arguments=last.arguments + piece.arguments)
        else:
            self.tool_calls.append(piece)

    def extend(self, more: "Output") -> None:
        self.reasoning += more.reasoning
        self.content += more.content
        for piece in more.tool_calls:
            self.add_call(piece)
        self.token_ids += more.token_ids
        self.logprobs += more.logprobs
        self.num_reasoning_tokens += more.num_reasoning_tokens
        self.finish_reason, self.stop_string = more.finish_reason, more.stop_string


@dataclass
class Result:
    prompt_token_ids: list[int]
    choices: list[Output]
    num_cached_tokens: int = 0

    @property
    def num_completion_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def num_values(self) -> int:
        """An estimate of the reply's size in JSON values, to decide if a thread builds it."""
        scores = (len(token.alternatives) + 1 for c in self.choices for token in c.logprobs)
        return self.num_completion_tokens + VALUES_PER_LOGPROB * sum(scores)

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(choice.num_reasoning_tokens for choice in self.choices)
