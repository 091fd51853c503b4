"""`context_management`: the edits that a request asks for, and the report of them."""

from typing import Any, Literal

from pydantic import Field

from chiasm.gateway.api.fields import Fields
from chiasm.gateway.prompt.history import Clearing, Edits, Shortened
from chiasm.runtime.errors import InvalidRequest

TOOL_USES, THINKING = "clear_tool_uses_20250919", "clear_thinking_20251015"


class Trigger(Fields):
    type: Literal["input_tokens", "tool_uses"] = "input_tokens"
    value: int = Field(100_000, ge=0)


class Amount(Fields):
    value: int = Field(ge=0)


class ClearToolUses(Fields):
    trigger: Trigger = Trigger()
    keep: Amount = Amount(value=3)
    clear_at_least: Amount = Amount(value=0)
    exclude_tools: set[str] = set()
    clear_tool_inputs: bool | set[str] = False

    def rule(self) -> Clearing:
        return Clearing(
            trigger=self.trigger.value,
            counts_uses=self.trigger.type == "tool_uses",
            keep=self.keep.value,
            least_tokens=self.clear_at_least.value,
            spared_tools=self.exclude_tools,
            clears_inputs=self.clear_tool_inputs,
        )


class KeptThinking(Fields):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: int = Field(1, ge=1)


class ContextManagement(Fields):
    edits: list[dict[str, Any]] = []

    def read(self) -> Edits:
        clearing, kept_turns, seen = None, None, []
        for index, edit in enumerate(self.edits):
            param, kind = f"context_management.edits[{index}]", edit.get("type")
            if kind not in (TOOL_USES, THINKING) or kind in seen:
                problem = f"{param}: Send only {TOOL_USES} and {THINKING}, each at most once."
                raise InvalidRequest(problem, f"{param}.type", "unsupported_parameter")
            seen.append(kind)
            if kind == TOOL_USES:
                clearing = ClearToolUses.parse(edit, param).rule()
            elif edit.get("keep") != "all":
                kept = KeptThinking.parse(edit.get("keep") or {}, f"{param}.keep")
                kept_turns = None if kept.type == "all" else kept.value
        return Edits(clearing=clearing, kept_thinking_turns=kept_turns)


def applied_edits(shortened: Shortened) -> list[dict[str, Any]]:
    edits = (
        (THINKING, "cleared_thinking_turns", shortened.thinking),
        (TOOL_USES, "cleared_tool_uses", shortened.tool_uses),
    )
    return [
        {"type": kind, name: cleared.count, "cleared_input_tokens": cleared.num_tokens}
        for kind, name, cleared in edits
        if cleared.count
    ]
