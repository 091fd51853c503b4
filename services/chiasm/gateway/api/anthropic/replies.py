"""A choice's output, as a message or as its events."""

import json
import math
import uuid
from collections.abc import Iterator
from typing import Any, TypeAlias

from chiasm.gateway.result import Output, Result
from chiasm.runtime.errors import RequestError

Event: TypeAlias = dict[str, Any]

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
SIGNATURE = "unsigned"  # some clients drop a thinking block that has no signature


def error_body(error: RequestError) -> dict[str, Any]:
    message = error.message
    if error.code == "context_length_exceeded":  # on these words, agents shorten their history
        message = f"prompt is too long. {message}"
    kind = ERROR_TYPES.get(error.http_status, "invalid_request_error")
    details = {"type": kind, "message": message, "param": error.param, "code": error.code}
    return {"type": "error", "error": details}


def message(model: str, result: Result) -> dict[str, Any]:
    """The whole message or, for a result with no choice yet, the empty one that opens a stream."""
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
    output = result.choices[0] if result.choices else Output(0)
    content: list[dict[str, Any]] = []
    if output.reasoning:
        content.append({"type": "thinking", "thinking": output.reasoning, "signature": SIGNATURE})
    if output.content.strip() or (output.content and not output.tool_calls):
        content.append({"type": "text", "text": output.content})
    for call in output.tool_calls:
        content.append(_tool_use(call.id, call.name) | {"input": _input(call.arguments)})
    return head | {"content": content, **_ending(output), "usage": _usage(result)}


class MessageEvents:
    def __init__(self) -> None:
        self._index = -1
        self._kind = ""  # the type of the open block
        # Whitespace is held here until text follows: clients cannot send a blank block back.
        self._blank = ""

    def of(self, result: Result, output: Output) -> Iterator[Event]:
        if output.reasoning:
            yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta("thinking_delta", thinking=output.reasoning)
        calls = list(output.tool_calls)
        if calls and not calls[0].id:  # the rest of the open call comes before any new text
            yield self._delta("input_json_delta", partial_json=calls.pop(0).arguments)
        text = self._blank = self._blank + output.content
        ends_as_text = output.finish_reason and not result.choices[0].tool_calls
        if text and (text.strip() or self._kind == "text" or ends_as_text):
            self._blank = ""
            yield from self._open({"type": "text", "text": ""})
            yield self._delta("text_delta", text=text)
        for call in calls:
            yield from self._close()
            yield from self._open(_tool_use(call.id, call.name) | {"input": {}})
            if call.arguments:
                yield self._delta("input_json_delta", partial_json=call.arguments)
        if output.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": _ending(output), "usage": _usage(result)}
            yield {"type": "message_stop"}

    def _open(self, block: dict[str, Any]) -> Iterator[Event]:
        if self._kind != block["type"]:
            yield from self._close()
            self._index, self._kind = self._index + 1, block["type"]
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Event:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Event]:
        if self._kind == "thinking":
            yield self._delta("signature_delta", signature=SIGNATURE)
        if self._kind:
            yield {"type": "content_block_stop", "index": self._index}
        self._kind = ""


def _tool_use(call_id: str, name: str) -> dict[str, Any]:
    return {"type": "tool_use", "id": f"toolu_{call_id.removeprefix('call_')}", "name": name}


def _input(arguments: str) -> Any:
    """A call's parsed arguments, or {} if the token limit cut them off."""
    try:
        return json.loads(arguments, parse_float=_finite_or_text, parse_constant=str)
    except (ValueError, RecursionError):
        return {}


def _finite_or_text(number: str) -> float | str:
    return float(number) if math.isfinite(float(number)) else number


def _ending(output: Output) -> dict[str, Any]:
    reason = "stop_sequence" if output.stop_string else STOP_REASONS.get(output.finish_reason or "")
    return {"stop_reason": reason, "stop_sequence": output.stop_string or None}


def _usage(result: Result) -> dict[str, int]:
    """Anthropic's usage, whose input_tokens excludes cached tokens. Cache writes are free here."""
    return {
        "input_tokens": len(result.prompt_token_ids) - result.num_cached_tokens,
        "cache_read_input_tokens": result.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": result.num_completion_tokens,
    }
