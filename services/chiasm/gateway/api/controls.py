"""The fields that steer an answer: its format, tools and thinking.

The chat API nests a tool's or a format's details under a key, and the responses API does not.
Both spellings are taken on every route.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from chiasm.gateway.api.fields import Fields, GenerationFields
from chiasm.gateway.prompt import grammar
from chiasm.gateway.prompt.chat_spec import ChatSpec, Tool, ToolChoice
from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.prompt.history import Edits
from chiasm.gateway.prompt.model import THINKING_SWITCHES, ServedModel
from chiasm.gateway.request import Job, Prompt
from chiasm.runtime.errors import InvalidRequest

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is no limit
ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
MAX_TOOLS = 512
USUAL_ANSWER_TOKENS = 8192


def _details(value: dict[str, Any], key: str, param: str) -> tuple[Any, str]:
    """The object nested under `key`, or else `value` itself, with its field's name."""
    return (value[key], f"{param}.{key}") if value.get(key) is not None else (value, param)


class SchemaFormat(Fields):
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = False
    description: str = ""

    def format(self, param: str, *, strict: bool) -> grammar.Format:
        schema = grammar.json_value(self.schema_, f"{param}.schema", strict=strict)
        return schema | {"description": self.description} if self.description else schema


def read_format(value: dict[str, Any], param: str) -> grammar.Format | None:
    match value.get("type"):
        case "text":
            return None
        case "json_object" if not value.get("schema"):
            return grammar.json_value(grammar.ANY_OBJECT)
        case "json_schema" | "json_object":
            details, param = _details(value, "json_schema", param)
            given = SchemaFormat.parse(details, param)
            return given.format(param, strict=given.strict)
    raise InvalidRequest(f"{param}.type must be text, json_object or json_schema.", f"{param}.type")


class StructuredOutputs(Fields):
    """vLLM's `structured_outputs` field."""

    json_: dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str = Field("", pattern=r"^[^\x00]*$")
    choice: list[Annotated[str, Field(min_length=1)]] = []

    def formats(self) -> list[grammar.Format]:
        if unknown := [name for name, value in (self.model_extra or {}).items() if value]:
            param = f"structured_outputs.{unknown[0][:40]}"
            advice = "Send json, json_object, regex or choice."
            raise InvalidRequest(
                f"{param} is not supported. {advice}", param, "unsupported_parameter"
            )
        formats = []
        if self.json_object:
            formats.append(grammar.json_value(grammar.ANY_OBJECT))
        if self.json_ is not None:
            formats.append(grammar.json_value(self.json_, "structured_outputs.json"))
        if self.regex:
            formats.append(grammar.regex(self.regex))
        if self.choice:
            formats.append(grammar.one_of([grammar.literal(text) for text in self.choice]))
        return formats


class FormatFields(GenerationFields):
    """The fields that constrain an answer's format."""

    response_format: dict[str, Any] = {}
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})

    def answer_format(self, *others: grammar.Format | None) -> grammar.Format | None:
        own = read_format(self.response_format, "response_format") if self.response_format else None
        given = [found for found in (own, *others, *self.structured_outputs.formats()) if found]
        if len(given) > 1:
            raise InvalidRequest("Give the answer one format, not several.", "response_format")
        return given[0] if given else None


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


def _function(value: dict[str, Any], param: str) -> tuple[Function, str]:
    if value.get("type", "function") != "function":
        raise InvalidRequest(
            f"{param}: This model does not know that type of tool. "
            'Leave this one out, or send it with the type "function" and its parameters.',
            f"{param}.type",
            "unsupported_parameter",
        )
    details, param = _details(value, "function", param)
    return Function.parse(details, param), param


def read_function(value: dict[str, Any], param: str) -> Tool:
    function, param = _function(value, param)
    details = function.model_dump(include=set(Function.model_fields), exclude_none=True)
    return Tool(
        name=function.name,
        declaration={"type": "function", "function": details},
        parameters=function.parameters,
        strict=bool(function.strict),
        param=f"{param}.parameters",
    )


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget | None = None


class Reasoning(Fields):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None


class ChatFields(FormatFields):
    """The fields of the routes that take a conversation: tools, reasoning and template options."""

    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: dict[str, Any] = {"type": "auto"}
    parallel_tool_calls: bool = True
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget | None = None
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"

    @field_validator("tool_choice", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _bare_mode(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @abstractmethod
    def conversation(self, model: ServedModel) -> ChatSpec: ...

    def edits(self) -> Edits:
        """How the client lets its history be shortened."""
        return Edits(truncates=self.truncation == "auto")

    def answer_room(self, context: int) -> int:
        """The tokens that a shortened history leaves for the answer."""
        return self.max_tokens or min(context // 8, USUAL_ANSWER_TOKENS)

    def chat_spec(self, model: ServedModel, turns: list[Turn], **more: Any) -> ChatSpec:
        self.mm_processor_kwargs = model.options.mm_processor_kwargs | self.mm_processor_kwargs
        model.family.media.with_options(self.mm_processor_kwargs)
        variables = dict(model.options.default_chat_template_kwargs)
        effort = self.reasoning_effort or self.reasoning.effort or ""
        if level := model.family.chat.efforts.get(effort):
            variables["reasoning_effort"] = level
        return ChatSpec(
            turns,
            tools=self._tools(),
            tool_choice=self._tool_choice(self.tool_choice),
            thinking=self._thinking(model),
            thinking_budget=min(self._budgets().values(), default=None),
            variables=variables | self.chat_template_kwargs,
            ignored=self._unusable_hints(model),
            **more,
        )

    def completed(self, job: Job, **prompt_fields: Any) -> Job:
        job = replace(job, prompt=self.completed_prompt(job.prompt))
        return super().completed(job, **prompt_fields)

    def completed_prompt(self, prompt: Prompt) -> Prompt:
        return replace(
            prompt,
            cache_salt=self.cache_salt,
            media_options=self.mm_processor_kwargs,
            add_special_tokens=self.add_special_tokens,
        )

    def _tools(self) -> list[Tool]:
        return [read_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]

    def _tool_choice(self, given: dict[str, Any]) -> ToolChoice:
        choice, several = given, self.parallel_tool_calls
        match choice.get("type"):
            case "none" | "auto" | "required":
                return ToolChoice(choice["type"], several=several)
            case "function":
                return ToolChoice("required", [_function(choice, "tool_choice")[0].name], False)
            case "allowed_tools":
                allowed = AllowedTools.parse(*_details(choice, "allowed_tools", "tool_choice"))
                names = [_function(tool, "tool_choice")[0].name for tool in allowed.tools]
                return ToolChoice(allowed.mode, names, several)
        raise InvalidRequest(
            "tool_choice must be none, auto, required, a function or allowed_tools.", "tool_choice"
        )

    def _unusable_hints(self, model: ServedModel) -> list[str]:
        """The names of the reasoning options that the request sets and this model ignores."""
        hints = {} if _thinks(model) else {**self._budgets(), **self._switches()}
        return [name for name, value in hints.items() if value]

    def _budgets(self) -> dict[str, int]:
        given = {
            "thinking.budget_tokens": self.thinking.budget_tokens if self.thinking else None,
            "reasoning.max_tokens": self.reasoning.max_tokens,
            "thinking_token_budget": self.thinking_token_budget,
        }
        return {name: value for name, value in given.items() if value is not None and value >= 0}

    def _switches(self) -> dict[str, object]:
        """Each field by which clients turn reasoning on or off, with None for those not sent."""
        return {
            "thinking": self.thinking and self.thinking.type != "disabled",
            "enable_thinking": self.enable_thinking,
            "reasoning_effort": self.reasoning_effort and self.reasoning_effort != "none",
            "reasoning.effort": self.reasoning.effort and self.reasoning.effort != "none",
            "reasoning.enabled": self.reasoning.enabled,
        }

    def _thinking(self, model: ServedModel) -> bool | None:
        """Whether to reason: as the request says, or else the server's default, or else None."""
        asked = self._switches() if _thinks(model) else {}
        for name in THINKING_SWITCHES:
            asked[f"chat_template_kwargs.{name}"] = self.chat_template_kwargs.get(name)
        given = {name: value for name, value in asked.items() if value is not None}
        for name, value in given.items():
            if not isinstance(value, bool):
                raise InvalidRequest(f"{name} must be true or false.", name)
        if len(set(given.values())) > 1:
            raise InvalidRequest(f"{' and '.join(given)} disagree.", next(iter(given)))
        defaults = model.options.default_chat_template_kwargs
        given = given or {name: defaults[name] for name in THINKING_SWITCHES if name in defaults}
        return all(given.values()) if given else None


def _thinks(model: ServedModel) -> bool:
    chat = model.family.chat
    return bool(chat.reasoning or chat.reasoning_parser or model.reasoning)
