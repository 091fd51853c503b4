"""Makes the prompt, the grammar and the parsers of one request agree."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from chiasm.gateway.prompt import grammar, tool_history
from chiasm.gateway.prompt.conversation import Turn, render, with_system_text
from chiasm.gateway.prompt.model import THINKING_SWITCHES, ServedModel
from chiasm.gateway.request import Job, OutputRules, Prompt, SamplingParams
from chiasm.models.markup import PLAIN_TOOLS, ReasoningFormat, ToolFormat
from chiasm.runtime.errors import InvalidRequest

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# The logit bias that rules a token out.
BANNED = -100


@dataclass(frozen=True)
class Tool:
    name: str
    declaration: Mapping[str, Any]  # as in a chat request
    parameters: Mapping[str, Any] | None
    strict: bool
    param: str  # the field of its parameters in the client's request
    enforced: Mapping[str, Any] | None = None  # the schema to enforce, if not the one that is shown


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    only: Sequence[str] | None = None
    several: bool = True


@dataclass(frozen=True)
class ChatSpec:
    """A conversation with its tools, answer format and reasoning switch, whichever API sent it."""

    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    answer_format: grammar.Format | None = None
    thinking: bool | None = None  # None leaves it to the model
    thinking_budget: int | None = None  # the most tokens of reasoning
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continuing: bool = False
    ignored: Sequence[str] = ()  # the request's hints that this model cannot use

    def prompt(self, model: ServedModel) -> Prompt:
        if reserved := self.variables.keys() & model.template.reserved_names:
            name = min(reserved)
            raise InvalidRequest(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        variables = {**self.variables, "add_generation_prompt": self.add_generation_prompt}
        if self.thinking is not None:
            variables |= {"thinking": self.thinking, "enable_thinking": self.thinking}
        declarations = [tool.declaration for tool in self.tools]
        if (native := model.family.chat.tools) and native.declare:
            if declarations:
                variables |= native.declare(declarations)
            if native.numbered:
                turns = tool_history.with_native_ids(self.turns, native)
            else:
                turns = tool_history.in_call_order(self.turns)
        elif self._has_vllms_tools(model):
            if self._callable():  # no token is known by which to ban calls, so none is offered
                variables["tools"] = declarations
            turns = tool_history.in_call_order(self.turns)
        else:
            offered = [tool.declaration for tool in self._callable()]
            optional = self.tool_choice.mode == "auto"
            turns = tool_history.as_plain_text(self.turns, offered, optional=optional)
        prompt = render(
            model,
            _with_schema(list(turns), self.answer_format),
            variables,
            continuing=self.continuing,
        )
        reasoning = model.reasoning
        if self.thinking is False and reasoning and _ends_with(model, prompt, reasoning.begin):
            # The template has no switch, so the reasoning is closed before it starts.
            closing = f"\n{reasoning.end}\n\n" if reasoning.on_own_lines else reasoning.end
            prompt = replace(prompt, content=f"{prompt.content}{model.tokenizer.mark(closing)}")
        return prompt

    def job(self, model: ServedModel, sampling: SamplingParams, rules: OutputRules) -> Job:
        """The prompt, with the grammar and the output rules that its tools and thinking need."""
        prompt, chat = self.prompt(model), model.family.chat
        callable_tools = self._callable()
        # vLLM's parser reads the calls that a model makes freely. Forced ones have our plain form.
        is_free = self._has_vllms_tools(model) and self.tool_choice.mode == "auto"
        markup = (chat.tools or PLAIN_TOOLS) if callable_tools and not is_free else None
        free_tools = callable_tools if is_free else []
        reasoning, opened = self._reasoning(model, prompt)
        answer = self._answer(callable_tools, markup, sampling, native=chat.tools is not None)
        if answer and reasoning:
            answer = grammar.after_reasoning(answer, reasoning, markup, opened=opened)
        if answer:
            # The grammar does not end free text, so the model's end markers must still do that.
            may_be_text = self.tool_choice.mode == "auto" and markup and not self.answer_format
            end_texts = rules.end_texts if may_be_text else ()
            sampling, rules = constrained(sampling, rules, answer)
            rules = replace(rules, end_texts=end_texts)
        elif free_tools or model.decoders_split_reasoning:
            if markup is None:
                rules = replace(rules, parser_json=self._parser_json(model, free_tools))
        else:
            sampling = self._with_bans(model, prompt, sampling, may_call=bool(callable_tools))
        if reasoning and self.thinking_budget is not None:
            if reasoning != chat.reasoning:
                raise InvalidRequest(
                    "A thinking budget needs the server's usual --reasoning-parser."
                )
            sampling = replace(sampling, thinking_token_budget=self.thinking_budget)
        rules = replace(
            rules,
            reasoning=None if rules.parser_json and model.decoders_split_reasoning else reasoning,
            starts_thinking=opened,
            tools=markup,
            tool_schemas={tool.name: tool.parameters or {} for tool in callable_tools},
            parallel_calls=self.tool_choice.several,
        )
        return Job(prompt, sampling, rules, ignored=self.ignored)

    def _has_vllms_tools(self, model: ServedModel) -> bool:
        """Whether the template shows the tools. Not if optional calls need a grammar, since only
        our plain form has one."""
        choice = self.tool_choice
        is_bound = (
            choice.only is not None or self.answer_format or any(t.strict for t in self.tools)
        )
        needs_grammar = self.tools and choice.mode == "auto" and is_bound
        return bool(model.family.chat.tool_parser) and not needs_grammar

    def _parser_json(self, model: ServedModel, tools: Sequence[Tool]) -> str:
        switches = {} if self.thinking is None else dict.fromkeys(THINKING_SWITCHES, self.thinking)
        return json.dumps(
            {
                "tools": [tool.declaration for tool in tools],
                "chat_template_kwargs": {**self.variables, **switches},
                "reasoning": model.decoders_split_reasoning,
            }
        )

    def _with_bans(
        self, model: ServedModel, prompt: Prompt, sampling: SamplingParams, *, may_call: bool
    ) -> SamplingParams:
        """Rules out reasoning that is off, and calls of tools that the prompt shows in vain."""
        banned = model.family.chat.tools if self.tools and not may_call else None
        no_reasoning = model.reasoning if self._must_stop_reasoning(model, prompt) else None
        if (banned or no_reasoning) and not sampling.ignore_eos:
            tag = grammar.structural_tag(grammar.plain_text(banned, no_reasoning))
            return replace(sampling, structural_tag=tag)
        if banned:  # a grammar would stop at the end token; vLLM takes no bias while speculating
            (opener,) = model.tokenizer.encode(model.tokenizer.mark(banned.opener))
            biases = dict(sampling.logit_bias) | {opener: BANNED}
            return replace(sampling, logit_bias=tuple(biases.items()))
        return sampling

    def _callable(self) -> list[Tool]:
        choice, by_name = self.tool_choice, {tool.name: tool for tool in self.tools}
        if len(by_name) < len(self.tools):
            raise InvalidRequest("Two tools have the same name.", "tools")
        if not set(choice.only or ()) <= by_name.keys():
            raise InvalidRequest("tool_choice names a tool that is not in tools.", "tool_choice")
        tools = [by_name[name] for name in (by_name if choice.only is None else choice.only)]
        if choice.mode == "required" and not tools:
            raise InvalidRequest(
                "tool_choice requires a call, but there are no tools.", "tool_choice"
            )
        return [] if choice.mode == "none" else tools

    def _reasoning(self, model: ServedModel, prompt: Prompt) -> tuple[ReasoningFormat | None, bool]:
        """The format of any reasoning that may follow, and whether the prompt has opened it. The
        rendered prompt decides, since a template may ignore the request's switch."""
        reasoning = model.reasoning
        if reasoning is None or self.continuing or _ends_with(model, prompt, reasoning.end):
            return None, False
        if _ends_with(model, prompt, reasoning.begin):
            return reasoning, True
        return (None if self.thinking is False else reasoning), False

    def _must_stop_reasoning(self, model: ServedModel, prompt: Prompt) -> bool:
        """Whether a grammar must forbid reasoning: it is off, but the template has no switch."""
        reasoning = model.reasoning
        if self.thinking is not False or reasoning is None:
            return False
        return not any(
            _ends_with(model, prompt, marker) for marker in (reasoning.begin, reasoning.end)
        )

    def _answer(
        self,
        tools: Sequence[Tool],
        markup: ToolFormat | None,
        sampling: SamplingParams,
        *,
        native: bool,
    ) -> grammar.Format | None:
        """The grammar of the answer after any reasoning, or None to leave it unconstrained."""
        if markup is None:
            return self.answer_format
        choice = self.tool_choice
        required = choice.mode == "required"
        # Even optional calls get a grammar, which keeps them to the tools' names. It cannot be
        # combined with ignore_eos or min_tokens, so it gives way unless the request needs it.
        restricted = choice.only is not None or any(tool.strict for tool in tools)
        if (sampling.ignore_eos or sampling.min_tokens) and not (
            required or restricted or self.answer_format
        ):
            return None
        # A schema fixes the order of arguments, which a model trained on tools may not follow. So
        # its optional calls get their schemas only if they are strict.
        enforced = [tool for tool in tools if required or tool.strict or not native]
        arguments = {tool.name: grammar.json_value(grammar.ANY_OBJECT) for tool in tools}
        shown = self._parameters_as_shown(markup) if enforced else {}
        for tool in enforced:
            schema = tool.enforced or shown[tool.name] or NO_ARGUMENTS
            arguments[tool.name] = grammar.json_value(schema, tool.param, strict=tool.strict)
        calls = grammar.calls_with(markup, arguments, several=choice.several)
        if required:
            return calls
        if self.answer_format:
            return grammar.one_of([calls, self.answer_format])
        return grammar.text_then_perhaps(calls, markup)

    def _parameters_as_shown(self, markup: ToolFormat) -> dict[str, Any]:
        shown = markup.as_shown([tool.declaration for tool in self.tools])
        return {tool["function"]["name"]: tool["function"].get("parameters") for tool in shown}


def constrained(
    sampling: SamplingParams, rules: OutputRules, answer: grammar.Format
) -> tuple[SamplingParams, OutputRules]:
    """Returns the sampling with this grammar, and the output rules for what the grammar allows."""
    for name in ("ignore_eos", "min_tokens"):
        if getattr(sampling, name):
            raise InvalidRequest(f"{name} cannot be combined with a schema.", name)
    # The grammar treats special tokens as text, and ends the answer itself.
    rules = replace(rules, skip_special_tokens=False, end_texts=())
    return replace(sampling, structural_tag=grammar.structural_tag(answer)), rules


def _with_schema(turns: list[Turn], answer_format: grammar.Format | None) -> list[Turn]:
    """Shows the model the schema that it must answer in. Beside the question, it would make a
    small model copy the schema's first choice instead of answering."""
    if not answer_format or "param" not in answer_format:  # no schema of the client's
        return turns
    schema = json.dumps(answer_format["json_schema"], ensure_ascii=False)
    lines = ["Answer in JSON that fits this schema.", answer_format.get("description"), schema]
    return with_system_text(turns, "\n".join(filter(None, lines)))


def _ends_with(model: ServedModel, prompt: Prompt, marker: str) -> bool:
    return str(prompt.content).rstrip().endswith(model.tokenizer.mark(marker))
