"""A choice's output, as the events of the responses API. The last event holds the whole."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, TypeAlias

from chiasm.gateway.api.openai.replies import logprob_entries
from chiasm.gateway.api.openai.response_tools import InputReader, Origin
from chiasm.gateway.api.responder import error_body
from chiasm.gateway.context import RequestContext
from chiasm.gateway.result import Output, Result, ToolCall
from chiasm.gateway.stored_items import item_id
from chiasm.runtime.errors import RequestError

Event: TypeAlias = dict[str, Any]

TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}  # the field for each


class ResponseEvents:
    def __init__(
        self, fields: dict[str, Any], ctx: RequestContext, tools: Mapping[str, Origin]
    ) -> None:
        self._ctx, self._tools = ctx, tools
        self._input = InputReader()
        self._fields: dict[str, Any] = fields | {
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._numbers = count()
        self._begun = False
        self._done: list[dict[str, Any]] = []
        self._item: dict[str, Any] = {}  # the output item that is being streamed, if any
        self._text = ""
        self._logprobs: list[dict[str, Any]] = []

    def of(self, result: Result, output: Output) -> Iterator[Event]:
        if not self._begun:
            self._begun = True
            self._fields["system_fingerprint"] = self._ctx.system_fingerprint
            response = self._fields | {"status": "in_progress", "output": []}
            yield self._event("created", response=response)
            yield self._event("in_progress", response=response)
        if output.reasoning:
            yield from self._open("reasoning", summary=[], content=[])
            yield self._delta(output.reasoning)
        calls = list(output.tool_calls)
        if calls and not calls[0].id:  # the rest of the open call comes before any new text
            yield from self._arguments(calls.pop(0).arguments)
        said_nothing = output.finish_reason and not (self._item or calls)
        if output.content or said_nothing:
            yield from self._open("message", role="assistant", content=[])
        if self._item.get("type") == "message" and (output.content or output.logprobs):
            yield self._delta(output.content, logprob_entries(output.logprobs))
        for call in calls:
            yield from self._close("completed")
            yield from self._open_call(call)
            yield from self._arguments(call.arguments)
        if output.finish_reason:
            status = "incomplete" if output.finish_reason == "length" else "completed"
            yield from self._close(status)
            response = self._fields | {
                "status": status,
                "output": self._done,
                "usage": _usage(result),
            }
            if status == "incomplete":
                response["incomplete_details"] = {"reason": "max_output_tokens"}
            yield self._event(status, response=response)

    def error(self, error: RequestError) -> list[Event]:
        """OpenAI's client raises on the first, for its `error`. Codex acts on the second."""
        details = {"message": error.message, "code": error.code}
        event = self._event("", **details, param=error.param, **error_body(error))
        failed = {"status": "failed", "output": self._done, "error": details, "store": False}
        return [event | {"type": "error"}, self._event("failed", response=self._fields | failed)]

    def _open_call(self, call: ToolCall) -> Iterator[Event]:
        tool, self._input = self._tools.get(call.name) or Origin(call.name), InputReader()
        kind = "custom_tool_call" if tool.is_custom else "function_call"
        fields = {"call_id": call.id, "name": tool.name, CALL_TEXTS[kind]: ""}
        return self._open(
            kind, **fields | ({"namespace": tool.namespace} if tool.namespace else {})
        )

    def _arguments(self, text: str) -> Iterator[Event]:
        if self._item["type"] == "custom_tool_call":
            text = self._input.read(text)
        if text:
            yield self._delta(text)

    def _open(self, kind: str, **fields: Any) -> Iterator[Event]:
        if self._item.get("type") == kind:
            return
        yield from self._close("completed")
        own_id = item_id(kind, self._fields["id"], len(self._done), is_input=False)
        self._item = {"id": own_id, "type": kind, "status": "in_progress", **fields}
        self._text, self._logprobs = "", []
        yield self._event("output_item.added", output_index=len(self._done), item=self._item)
        if kind not in CALL_TEXTS:
            yield self._item_event("content_part.added", part=self._part())

    def _delta(self, text: str, logprobs: list[dict[str, Any]] | None = None) -> Event:
        self._text += text
        self._logprobs += logprobs or []
        scores = {} if logprobs is None else {"logprobs": logprobs}
        return self._item_event(f"{TEXT_EVENTS[self._item['type']]}.delta", delta=text, **scores)

    def _close(self, status: str) -> Iterator[Event]:
        if not self._item:
            return
        kind = self._item["type"]
        done = f"{TEXT_EVENTS[kind]}.done"
        if kind in CALL_TEXTS:
            text = {CALL_TEXTS[kind]: self._text}
            yield self._item_event(done, name=self._item["name"], **text)
            item = self._item | {"status": status, **text}
        else:
            scores = {"logprobs": self._logprobs} if kind == "message" else {}
            yield self._item_event(done, text=self._text, **scores)
            yield self._item_event("content_part.done", part=self._part())
            item = self._item | {"status": status, "content": [self._part()]}
        yield self._event("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._item = {}

    def _part(self) -> dict[str, Any]:
        part: dict[str, Any] = {"type": TEXT_EVENTS[self._item["type"]], "text": self._text}
        if self._item["type"] == "message":
            part |= {"annotations": [], "logprobs": list(self._logprobs)}
        return part

    def _item_event(self, name: str, /, **fields: Any) -> Event:
        if self._item["type"] not in CALL_TEXTS:
            fields["content_index"] = 0
        return self._event(name, item_id=self._item["id"], output_index=len(self._done), **fields)

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _usage(result: Result) -> dict[str, Any]:
    prompt, completion = len(result.prompt_token_ids), result.num_completion_tokens
    return {
        "input_tokens": prompt,
        "input_tokens_details": {
            "cached_tokens": result.num_cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": result.num_reasoning_tokens},
        "total_tokens": prompt + completion,
    }
