"""Puts tools, earlier calls and their results into the form that a model can read."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from chiasm.gateway.prompt.conversation import Turn, with_system_text
from chiasm.models.markup import PLAIN_TOOLS, ToolFormat, Tools


def with_native_ids(turns: Sequence[Turn], markup: ToolFormat) -> Iterator[Turn]:
    """Replaces clients' call ids with the model's own, from which it reads the tools' names."""
    unanswered: dict[str, deque[str]] = {}  # some clients give several calls one id
    count = 0
    for turn in turns:
        if turn.tool_calls:
            calls, fresh = [], dict[str, deque[str]]()
            for call in turn.tool_calls:
                calls.append(replace(call, id=markup.label(call.name, count)))
                fresh.setdefault(call.id, deque()).append(calls[-1].id)
                count += 1
            unanswered.update(fresh)
            yield replace(turn, tool_calls=calls)
        elif turn.role == "tool" and unanswered.get(turn.tool_call_id):
            yield replace(turn, tool_call_id=unanswered[turn.tool_call_id].popleft())
        else:
            yield turn


def in_call_order(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Sorts tool results into their calls' order, for a template that shows no call ids."""
    places: dict[str, int] = {}
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            yield from sorted(run, key=lambda turn: places.get(turn.tool_call_id, len(places)))
            continue
        for turn in run:
            places = {call.id: place for place, call in enumerate(turn.tool_calls)}
            yield turn


def as_plain_text(turns: Sequence[Turn], tools: Tools, *, optional: bool = False) -> Iterator[Turn]:
    """Writes tools, calls and results as plain text, for a template that does not support tools."""
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = f"You can call these tools:\n{listing}\nWrite a call as {_call('NAME', '{...}')}"
        if optional:
            text += "\nIf you need no tool, or have its result, answer in plain words."
        turns = with_system_text(turns, text)
    names: dict[str, str] = {}
    for turn in turns:
        if turn.role == "tool":
            name = names.get(turn.tool_call_id) or turn.name or "the tool"
            yield Turn("user", [f"Result of {name}:\n", *turn.parts])
        else:
            names |= {call.id: call.name for call in turn.tool_calls}
            calls = [_call(call.name, call.arguments) for call in turn.tool_calls]
            yield replace(turn, parts=[*turn.parts, *calls], tool_calls=()) if calls else turn


def _call(name: str, arguments: str) -> str:
    markup = PLAIN_TOOLS
    return f"{markup.call_begin}{name}{markup.arguments_begin}{arguments}{markup.call_end}"
