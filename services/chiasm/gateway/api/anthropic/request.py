"""A request to /v1/messages, as a job."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, field_validator

from chiasm.gateway.api.anthropic.blocks import BLOCKS, Block, Message, as_blocks, system_turns
from chiasm.gateway.api.anthropic.context_management import ContextManagement
from chiasm.gateway.api.controls import ChatFields, Effort, SchemaFormat, ToolName
from chiasm.gateway.api.fields import Fields, Stop
from chiasm.gateway.prompt import grammar
from chiasm.gateway.prompt.chat_spec import ChatSpec, Tool, ToolChoice
from chiasm.gateway.prompt.history import Edits
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Job
from chiasm.runtime.errors import InvalidRequest

MODES: dict[str, Literal["none", "auto", "required"]] = {
    "none": "none",
    "auto": "auto",
    "any": "required",
    "tool": "required",
}


class ToolFields(Fields):
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoiceFields(Fields):
    type: Literal["none", "auto", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Fields):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class MessagesRequest(ChatFields):
    """A Messages request. Sampling fields that the chat route also has mean the same here."""

    messages: list[Message] = Field(min_length=1)
    system: list[Block] = []
    stop_sequences: list[Stop] = Field([], max_length=64)
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None
    context_management: ContextManagement = ContextManagement()
    mcp_servers: list[Any] = []
    n: int = Field(1, ge=1, le=1)

    _blocks = field_validator("system", mode="before", json_schema_input_type=BLOCKS)(as_blocks)

    def conversation(self, model: ServedModel) -> ChatSpec:
        if self.mcp_servers:
            message = "mcp_servers: The server calls no tools itself. Send them as tools."
            raise InvalidRequest(message, "mcp_servers", "unsupported_parameter")
        turns = system_turns(self.system)
        for index, item in enumerate(self.messages):
            turns += item.turns(f"messages[{index}]")
        # A final assistant message is the beginning of the answer, which the model continues.
        prefilled = turns[-1].role == "assistant" and not turns[-1].tool_calls
        chat_spec = self.chat_spec(
            model,
            turns,
            answer_format=self.answer_format(*self._formats()),
            add_generation_prompt=not prefilled,
            continuing=prefilled,
        )
        variables, ignored = dict(chat_spec.variables), list(chat_spec.ignored)
        if level := model.family.chat.efforts.get(self.output_config.effort or ""):
            variables["reasoning_effort"] = level
        elif self.output_config.effort:
            ignored.append("output_config.effort")
        # In this API a model thinks only when it is asked to.
        thinking = bool(chat_spec.thinking) if model.reasoning else chat_spec.thinking
        return replace(chat_spec, variables=variables, ignored=ignored, thinking=thinking)

    def edits(self) -> Edits:
        return replace(self.context_management.read(), truncates=super().edits().truncates)

    def answer_room(self, context: int) -> int:
        return min(super().answer_room(context), context // 8)

    def job(self, model: ServedModel, spec: ChatSpec) -> Job:
        sampling = self.sampling(model, self.max_tokens, None)
        rules = replace(self.output_rules(model), stop=(*self.stop, *self.stop_sequences))
        job = self.completed(spec.job(model, sampling, rules))
        # Agents send the same large max_tokens to every model, so it may exceed the context.
        return replace(job, clamp_max_tokens=True)

    def _formats(self) -> list[grammar.Format]:
        given = {"output_config.format": self.output_config.format}
        given["output_format"] = self.output_format
        return [form.format(param, strict=True) for param, form in given.items() if form]

    def _tools(self) -> list[Tool]:
        return list(map(self._tool, range(len(self.tools))))

    def _tool(self, index: int) -> Tool:
        param = f"tools[{index}]"
        if (self.tools[index].get("type") or "custom") != "custom":
            raise InvalidRequest(
                f"{param}: This model knows none of Anthropic's built-in tools. Leave this one "
                "out, or send it with no type, and with a description and an input_schema.",
                f"{param}.type",
                "unsupported_parameter",
            )
        tool = ToolFields.parse(self.tools[index], param)
        function = tool.model_dump(include={"name", "description"}, exclude_none=True)
        declaration = {"type": "function", "function": function | {"parameters": tool.input_schema}}
        return Tool(tool.name, declaration, tool.input_schema, tool.strict, f"{param}.input_schema")

    def _tool_choice(self, given: dict[str, Any]) -> ToolChoice:
        choice = ToolChoiceFields.parse(given, "tool_choice")
        only = [choice.name] if choice.type == "tool" else None
        return ToolChoice(MODES[choice.type], only, not (only or choice.disable_parallel_tool_use))
