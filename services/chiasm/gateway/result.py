"""What the pipeline gives an API: the events Started, any number of Deltas, then Finished."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

VALUES_PER_LOGPROB = 10  # roughly: its token, its number and the list of its bytes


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


@dataclass(frozen=True)
class Started:
    """The prefill is done. This is the first event, so earlier errors keep their HTTP status."""

    prompt_token_ids: list[int]
    num_cached_tokens: int


@dataclass(frozen=True)
class Delta:
    """New output of one choice. The choice's last Delta has a finish reason."""

    output: Output
    so_far: Result  # all choices, with this output in them


@dataclass(frozen=True)
class Finished:
    result: Result


Event: TypeAlias = Started | Delta | Finished
