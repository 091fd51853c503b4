"""The kinds of tool that only the responses API has. A model sees each as a plain function."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pydantic import Field

from chiasm.gateway.api.controls import MAX_TOOLS, ToolName, read_function
from chiasm.gateway.api.fields import Fields
from chiasm.gateway.prompt.chat_spec import Tool
from chiasm.gateway.prompt.lark_pattern import MAX_CHARS, lark_pattern
from chiasm.runtime.errors import InvalidRequest

# OpenAI's servers run these. Clients such as Codex offer some by default, and work without them.
HOSTED = re.compile(r"((?:web|file|tool)_search|code_interpreter|image_generation|mcp)(_\w+)?")
INPUT_BEGIN = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# A JSON string's text, as far as its escapes and surrogate pairs are whole.
WHOLE_TEXT = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB]).{4}|\\u.{4}\\u.{4})*+')


class Namespace(Fields):
    name: ToolName
    description: str = ""
    tools: list[dict[str, Any]]


class CustomFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field("", max_length=MAX_CHARS)


class CustomTool(Fields):
    """Its input is free text, which the model writes as a function's only argument."""

    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat()

    def tool(self, param: str) -> Tool:
        form, param = self.format, f"{param}.format"
        shown, enforced = {"type": "string"}, {"type": "string"}
        if form.type == "grammar":
            try:
                pattern = (
                    lark_pattern(form.definition) if form.syntax == "lark" else form.definition
                )
            except ValueError as error:
                problem = f"{param}: The grammar cannot be enforced, since {error}."
                raise InvalidRequest(problem, param, "invalid_schema") from None
            shown["description"] = f"It must fit this {form.syntax} grammar:\n{form.definition}"
            enforced["pattern"] = f"^(?:{pattern})$"
        function = {"name": self.name, "description": self.description}
        declaration = {"type": "function", "function": function | {"parameters": _taking(shown)}}
        return Tool(self.name, declaration, _taking(shown), True, param, _taking(enforced))


def _taking(text: dict[str, str]) -> dict[str, Any]:
    only = {"required": ["input"], "additionalProperties": False}
    return {"type": "object", "properties": {"input": text}, **only}


class Origin(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


@dataclass
class Toolbox:
    tools: list[Tool] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)  # by the name that the model sees
    hosted: list[str] = field(default_factory=list)  # the types that were left out

    def add(self, given: dict[str, Any], param: str) -> None:
        if hosted := HOSTED.fullmatch(str(given.get("type"))):
            self.hosted.append(hosted[1])
        elif given.get("type") == "namespace":
            namespace = Namespace.parse(given, param)
            for index, member in enumerate(namespace.tools):
                self._add_one(member, f"{param}.tools[{index}]", namespace, is_first=not index)
        else:
            self._add_one(given, param)

    def _add_one(
        self,
        given: dict[str, Any],
        param: str,
        namespace: Namespace | None = None,
        *,
        is_first: bool = False,
    ) -> None:
        if len(self.tools) == MAX_TOOLS:
            raise InvalidRequest(f"A request has at most {MAX_TOOLS} tools.", param)
        is_custom = given.get("type") == "custom"
        tool = (
            CustomTool.parse(given, param).tool(param) if is_custom else read_function(given, param)
        )
        origin = Origin(tool.name, namespace.name if namespace else "", is_custom)
        if namespace:
            function = tool.declaration["function"] | {"name": shown_name(*origin[:2])}
            if is_first and namespace.description:  # once, since it may be long
                about = f"About the tools of {namespace.name}: {namespace.description}"
                function["description"] = f"{function.get('description', '')}\n\n{about}".lstrip()
            declaration = {"type": "function", "function": function}
            tool = replace(tool, name=function["name"], declaration=declaration)
        self.tools.append(tool)
        self.origins[tool.name] = origin


def shown_name(name: str, namespace: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def as_function(choice: dict[str, Any]) -> dict[str, Any]:
    """A `tool_choice`, with its tools named as the model sees them."""
    if choice.get("type") in ("function", "custom") and isinstance(name := choice.get("name"), str):
        return {"type": "function", "name": shown_name(name, choice.get("namespace") or "")}
    if isinstance(allowed := choice.get("tools"), list):
        return choice | {"tools": [as_function(t) if isinstance(t, dict) else t for t in allowed]}
    return choice


class InputReader:
    """Takes a custom call's text out of its arguments as they stream."""

    def __init__(self) -> None:
        self._unread, self._has_begun = "", False

    def read(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            if not (begin := INPUT_BEGIN.match(self._unread)):
                return ""
            self._unread, self._has_begun = self._unread[begin.end() :], True
        whole = WHOLE_TEXT.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
