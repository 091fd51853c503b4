"""Validation, and the fields that the routes share."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from chiasm.gateway.api.unsupported import UNSUPPORTED, unsupported
from chiasm.gateway.prompt.model import SAMPLING_DEFAULTS, ServedModel
from chiasm.gateway.request import Job, OutputRules, SamplingParams
from chiasm.runtime.errors import InvalidRequest

MAX_CHOICES = 128
# Fields that only tune an answer's style. A route that lacks one reports it as ignored.
HINTS = ("reasoning_effort", "verbosity")

Limit = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=1000)]


class Fields(BaseModel):
    """A null field counts as absent. Unknown fields are let through: clients add many."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: item for name, item in value.items() if item is not None}

    @classmethod
    def parse(cls, body: Any, param: str = "") -> Self:
        """Validates the body. Raises InvalidRequest, which names the field but not its value."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            for step in first["loc"]:
                param += f"[{step}]" if isinstance(step, int) else f".{step[:40]}"
            param = param.lstrip(".")
            problem = first["msg"].removeprefix("Value error, ")
            if first["type"] == "model_type":
                problem = "Input should be an object"
            raise InvalidRequest(f"{param}: {problem}.", param) from None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(Fields):
    """The sampling and stopping fields of every route that generates."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Limit | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stop: list[Stop] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=64)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = Field(0, ge=0, lt=2**31)
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024)
    return_token_ids: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=str | list[Stop])
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            neutral = UNSUPPORTED.get(name)
            if neutral is not None and value not in ([], "", *neutral):
                raise unsupported(name)
        return self

    def sampling(
        self, model: ServedModel, limit: int | None, top_logprobs: int | None
    ) -> SamplingParams:
        check_token_ids(model, list(self.logit_bias), "logit_bias")
        check_token_ids(model, self.stop_token_ids, "stop_token_ids")
        if limit is not None and self.min_tokens > limit:
            raise InvalidRequest("min_tokens is over the token limit.", "min_tokens")
        given = self.model_dump(include=set(SAMPLING_DEFAULTS), exclude_none=True)
        chosen: dict[str, Any] = model.sampling_defaults | given
        chosen["top_k"] = max(0, chosen.get("top_k", 0))
        if chosen.get("top_p", 1) < 1e-6:  # OpenAI's way to ask for the likeliest token only
            chosen |= {"top_p": 1, "top_k": 1}
        return SamplingParams(
            **chosen,
            max_tokens=limit,
            min_tokens=self.min_tokens,
            seed=None if self.seed == -1 else self.seed,
            logit_bias=tuple(self.logit_bias.items()),
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
        )

    def output_rules(self, model: ServedModel) -> OutputRules:
        return OutputRules(
            stop=tuple(self.stop),
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            end_texts=() if self.ignore_eos else model.family.chat.end_texts,
        )

    def completed(self, job: Job, **prompt_fields: Any) -> Job:
        """The job with this request's model, `n`, cache salt and ignored hints filled in."""
        prompt = replace(job.prompt, cache_salt=self.cache_salt, **prompt_fields)
        hints = [name for name in HINTS if name in (self.model_extra or {})]
        ignored = (*job.ignored, *hints)
        return replace(job, prompt=prompt, num_choices=self.n, model=self.model, ignored=ignored)


def check_token_ids(model: ServedModel, token_ids: list[int], param: str) -> None:
    size = model.family.vocab_size
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
        raise InvalidRequest(f"{param}: Token ids must be from 0 to {size - 1}.", param)
