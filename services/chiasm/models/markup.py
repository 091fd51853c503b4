"""How models mark up reasoning and tool calls in the text that they write."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Tools: TypeAlias = Sequence[Mapping[str, Any]]  # as in a chat request


@dataclass(frozen=True)
class ReasoningFormat:
    begin: str
    end: str
    on_own_lines: bool = False  # the line breaks after a marker are markup too


@dataclass(frozen=True)
class ToolFormat:
    """A call is: call_begin, its label, arguments_begin, its arguments, call_end."""

    call_begin: str
    arguments_begin: str
    call_end: str
    section_begin: str = ""
    section_end: str = ""
    name_prefix: str = ""
    numbered: bool = False  # the label ends in a colon and the call's number
    # The template variables that declare the tools, for a template that knows tools.
    declare: Callable[[Tools], dict[str, Any]] | None = None
    separator: str = ""  # between two calls
    # The marker that begins every call, where call_begin has plain text after it. A grammar then
    # holds the model to that text, since one space more would hide the call.
    opening_token: str = ""
    history_as_objects: bool = False  # the template wants past arguments parsed, not as JSON text
    xml_arguments: bool = False  # each is <parameter=NAME>VALUE</parameter>; otherwise, JSON
    # The tools with their arguments in the order that the prompt shows. A grammar allows no other.
    as_shown: Callable[[Tools], Tools] = list

    @property
    def opener(self) -> str:
        """The token without which the model cannot call a tool, if there is one."""
        return self.section_begin or self.opening_token

    def label(self, name: str, number: int) -> str:
        return self.name_prefix + name + (f":{number}" if self.numbered else "")

    def name_in(self, label: str) -> str:
        name = label.strip().removeprefix(self.name_prefix)
        stem, colon, number = name.rpartition(":")
        return stem if self.numbered and colon and number.isdigit() else name


# For models that were not trained on tools: a grammar makes them write this.
PLAIN_TOOLS = ToolFormat(
    '<tool_call>{"name": "', '", "arguments": ', "}</tool_call>", opening_token="<tool_call>"
)
