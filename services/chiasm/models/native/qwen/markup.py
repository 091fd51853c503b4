"""Qwen's reasoning and tool calls."""

from typing import Any

from chiasm.models.markup import ReasoningFormat, ToolFormat, Tools


def declare_tools(tools: Tools) -> dict[str, Any]:
    return {"tools": tools}


QWEN_REASONING = ReasoningFormat("<think>", "</think>", on_own_lines=True)
JSON_TOOLS = ToolFormat(
    call_begin='<tool_call>\n{"name": "',
    arguments_begin='", "arguments": ',
    call_end="}\n</tool_call>",
    separator="\n",
    opening_token="<tool_call>",
    declare=declare_tools,
    history_as_objects=True,
)
XML_TOOLS = ToolFormat(
    call_begin="<tool_call>\n<function=",
    arguments_begin=">\n",
    call_end="</function>\n</tool_call>",
    separator="\n",
    opening_token="<tool_call>",
    declare=declare_tools,
    history_as_objects=True,
    xml_arguments=True,
)
# Maps reasoning_effort to the three levels that Qwen3.8's template takes.
EFFORTS = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "xhigh",
    "xhigh": "xhigh",
    "max": "xhigh",
}
