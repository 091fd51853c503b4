"""The items of a response's input, as turns."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import field_validator

from chiasm.gateway.api.fields import Fields
from chiasm.gateway.api.openai.messages import CalledFunction, Message, Part, as_parts, read_parts
from chiasm.gateway.api.openai.response_tools import shown_name
from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.result import ToolCall
from chiasm.runtime.errors import InvalidRequest


class Call(CalledFunction):
    call_id: str = ""
    namespace: str = ""
    input: str = ""  # a custom tool's


class CallResult(Fields):
    call_id: str = ""
    output: list[Part]

    _parts = field_validator("output", mode="before")(as_parts)


class PastReasoning(Fields):
    content: list[Part] = []
    summary: list[Part] = []


def turns_of(items: Iterable[tuple[dict[str, Any], str]]) -> list[Turn]:
    """Takes each item with its field. An assistant's reasoning, message and calls are one turn."""
    turns: list[Turn] = []
    for item, param in items:
        turn, last = _turn(item, param), turns[-1] if turns else None
        if last and last.role == turn.role == "assistant" and not turn.reasoning:
            calls = [*last.tool_calls, *turn.tool_calls]
            turns[-1] = replace(last, parts=[*last.parts, *turn.parts], tool_calls=calls)
        else:
            turns.append(turn)
    return turns


def _turn(item: dict[str, Any], param: str) -> Turn:
    match item.get("type") or "message":
        case "message":
            return Message.parse(item, param).turn(param)
        case "function_call" | "custom_tool_call" as kind:
            call = Call.parse(item, param)
            if kind == "custom_tool_call":
                call.arguments = json.dumps({"input": call.input}, ensure_ascii=False)
            name = shown_name(call.name, call.namespace)
            return Turn(
                "assistant", [], tool_calls=[ToolCall(0, call.arguments, call.call_id, name)]
            )
        case "function_call_output" | "custom_tool_call_output":
            result = CallResult.parse(item, param)
            parts = read_parts(result.output, f"{param}.output")
            return Turn("tool", parts, tool_call_id=result.call_id)
        case "reasoning":
            past = PastReasoning.parse(item, param)
            text = "".join(part.text or "" for part in past.content or past.summary)
            return Turn("assistant", [], reasoning=text)
    raise InvalidRequest(
        f"{param}: An item must be a message, reasoning, or the call or output of a function or a "
        "custom tool.",
        f"{param}.type",
        "unsupported_parameter",
    )
