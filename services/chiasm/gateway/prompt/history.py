"""Shortens a conversation in steps, so that the prefix cache holds between them.

A client sends its whole history each time, to any gateway. So each function plays the conversation
through from its start, and cuts wherever an earlier request would have been cut. Sizes are
estimates, because media that is dropped is never opened.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.request import Media

KEPT_SHARE = 1 / 4  # of the room, after a cut. What is kept is then prefilled again.
KEPT_MEDIA = 3  # the latest items, which a cut spares if they fit
CLEARED = "[This result was removed to save space.]"


@dataclass(frozen=True)
class Clearing:
    """Anthropic's clear_tool_uses."""

    trigger: int
    counts_uses: bool  # whether the trigger counts tool uses, or else tokens
    keep: int
    least_tokens: int
    spared_tools: Collection[str]
    clears_inputs: bool | Collection[str]


@dataclass(frozen=True)
class Edits:
    truncates: bool = False
    clearing: Clearing | None = None
    kept_thinking_turns: int | None = None  # None keeps all


@dataclass(frozen=True)
class Cleared:
    count: int = 0
    num_tokens: int = 0


@dataclass(frozen=True)
class Shortened:
    turns: Sequence[Turn]
    thinking: Cleared = Cleared()
    tool_uses: Cleared = Cleared()
    num_dropped: int = 0  # turns


@dataclass(frozen=True)
class Sizes:
    """Estimates, in tokens."""

    of_text: Callable[[str], int]
    of_media: Callable[[Media], int] = lambda _: 0
    of_markup: int = 12  # around a turn, and twice around a call

    def of(self, turn: Turn) -> int:
        sizes = [
            self.of_text(part) if isinstance(part, str) else self.of_media(part)
            for part in (*turn.parts, turn.reasoning)
        ]
        calls = (self.of_text(c.name + c.arguments) + 2 * self.of_markup for c in turn.tool_calls)
        return self.of_markup + sum(sizes) + sum(calls)


def media_of(turns: Sequence[Turn]) -> list[Media]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Media)]


def without_thinking(turns: Sequence[Turn], keep: int, sizes: Sizes) -> tuple[list[Turn], Cleared]:
    """Keeps the reasoning of the last `keep` answers. A tool loop is one answer."""
    answers = list(accumulate(turn.role == "user" for turn in turns))
    old = set(sorted({n for n, turn in zip(answers, turns, strict=True) if turn.reasoning})[:-keep])
    edited, num_tokens = list(turns), 0
    for index, turn in enumerate(turns):
        if answers[index] in old:
            edited[index] = replace(turn, reasoning="")
            num_tokens += sizes.of_text(turn.reasoning)
    return edited, Cleared(len(old), num_tokens)


def with_results_cleared(
    turns: Sequence[Turn], rule: Clearing, sizes: Sizes, fixed: int, room: int
) -> tuple[list[Turn], Cleared]:
    """`fixed` tokens stand in every prompt besides its turns, and a prompt has `room` in all."""
    uses = _tool_uses(turns, rule.spared_tools)
    places = [use.result for use in uses]
    results = [index for index, turn in enumerate(turns) if turn.role == "tool"]
    totals = list(accumulate(map(sizes.of, turns), initial=fixed))
    savings = list(accumulate((use.saving(turns, rule, sizes) for use in uses), initial=0))
    done = 0
    for end in _request_ends(turns):
        goal = max(done, bisect_left(places, end) - rule.keep)
        size, gain = totals[end] - savings[done], savings[goal] - savings[done]
        num_uses = bisect_left(results, end)
        before, after = (
            (num_uses - done, num_uses - goal) if rule.counts_uses else (size, size - gain)
        )
        # A history that stays at the trigger would otherwise lose one result at every turn.
        is_worth_it = not done or after < rule.trigger or goal - done >= 3 * (rule.keep - 1)
        if size > room or (before > rule.trigger and gain >= rule.least_tokens and is_worth_it):
            done = goal
    edited = list(turns)
    for use in uses[:done]:
        use.clear(edited, rule)
    return edited, Cleared(done, max(0, savings[done]))


def truncated(turns: Sequence[Turn], sizes: Sizes, room: int, max_media: int) -> list[Turn]:
    """Drops the oldest turns. System turns stay, and so does the text that began a tool loop."""
    is_system = [turn.role == "system" for turn in turns]
    costs = list(map(sizes.of, turns))
    totals = list(accumulate(costs, initial=0))
    system = list(accumulate(map(int.__mul__, costs, is_system), initial=0))
    media = list(accumulate((len(media_of([turn])) for turn in turns), initial=0))
    tasks = _starts(turns)
    starts = list(tasks)

    def fill(start: int, end: int, *, with_system: bool = True) -> float:
        """The share of the room that a request's turns from `start` take."""
        size = totals[end] - totals[start] + sum(map(sizes.of, tasks[start]))
        size += system[start] if with_system else system[start] - system[end]
        return max(size / max(1, room), (media[end] - media[start]) / max(1, max_media))

    def is_enough(start: int, following: int, end: int) -> bool:
        loses_media = media[end] - media[following] < min(KEPT_MEDIA, media[end] - media[start])
        is_small = fill(start, end, with_system=False) <= KEPT_SHARE * (
            1 - system[end] / max(1, room)
        )
        return fill(start, end) <= 1 and (is_small or loses_media)

    at = 0
    for end in _request_ends(turns):
        if fill(starts[at], end) > 1:
            while at + 1 < len(starts) and starts[at + 1] < end:
                if is_enough(starts[at], starts[at + 1], end):
                    break
                at += 1
    start = starts[at]
    return [
        *(turn for turn in turns[:start] if turn.role == "system"),
        *tasks[start],
        *turns[start:],
    ]


def _request_ends(turns: Sequence[Turn]) -> list[int]:
    """Where each earlier request ended, and this one."""
    return [*(index for index, turn in enumerate(turns) if turn.role == "assistant"), len(turns)]


def _starts(turns: Sequence[Turn]) -> dict[int, list[Turn]]:
    """The places at which a history may begin, each with the turn that must then precede it."""
    # A place between a call and its result is no start.
    last_results = {use.turn: use.result for use in _tool_uses(turns, ())}
    open_until = 0
    starts: dict[int, list[Turn]] = {0: []}
    task: list[Turn] = []
    for index, turn in enumerate(turns):
        if index > open_until:
            if turn.role == "user":
                starts[index] = []
            elif turn.role == "assistant" and turns[index - 1].role != "user":
                starts[index] = task
        open_until = max(open_until, last_results.get(index, 0))
        if turn.role == "user":
            task = [replace(turn, parts=[part for part in turn.parts if isinstance(part, str)])]
    return starts


@dataclass(frozen=True)
class _ToolUse:
    turn: int  # the index of the turn that has the call
    call: int  # its index there
    result: int  # the index of the turn that answers it

    def saving(self, turns: Sequence[Turn], rule: Clearing, sizes: Sizes) -> int:
        result, call = turns[self.result], turns[self.turn].tool_calls[self.call]
        saved = sizes.of(result) - sizes.of(replace(result, parts=[CLEARED]))
        return saved + sizes.of_text(call.arguments) * _clears_input(rule, call.name)

    def clear(self, turns: list[Turn], rule: Clearing) -> None:
        turns[self.result] = replace(turns[self.result], parts=[CLEARED])
        if _clears_input(rule, turns[self.turn].tool_calls[self.call].name):
            calls = list(turns[self.turn].tool_calls)
            calls[self.call] = replace(calls[self.call], arguments="{}")
            turns[self.turn] = replace(turns[self.turn], tool_calls=calls)


def _clears_input(rule: Clearing, tool: str) -> bool:
    which = rule.clears_inputs
    return which if isinstance(which, bool) else tool in which


def _tool_uses(turns: Sequence[Turn], spared: Collection[str]) -> list[_ToolUse]:
    """In the order of their results. A result with an unknown id belongs to the latest call."""
    uses, calls, latest = [], dict[str, tuple[int, int]](), None
    for index, turn in enumerate(turns):
        for number, call in enumerate(turn.tool_calls):
            latest = calls[call.id] = (index, number)
        place = calls.get(turn.tool_call_id, latest) if turn.role == "tool" else None
        if place and turns[place[0]].tool_calls[place[1]].name not in spared:
            uses.append(_ToolUse(*place, index))
    return uses
