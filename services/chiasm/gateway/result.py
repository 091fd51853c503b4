"""What the pipeline tells an API about a job: Started, any number of Deltas, then Finished."""

from dataclasses import dataclass
from typing import TypeAlias

from chiasm.gateway.request import Output, Result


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
