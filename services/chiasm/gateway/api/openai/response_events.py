"""A choice's output, as the events of the responses API. The last event holds the whole."""

import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeAlias

from chiasm.gateway.api.openai.replies import logprob_entries
from chiasm.gateway.api.responder import error_body
from chiasm.gateway.context import RequestContext
from chiasm.gateway.result import Output, Result
from chiasm.runtime.errors import RequestError

Event: TypeAlias = dict[str, Any]

ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


class ResponseEvents:
    def __init__(self, fields: dict[str, Any], ctx: RequestContext) -> None:
        self._ctx = ctx
        self._fields = fields | {"error": None, "incomplete_details": None, "usage": None}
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
            yield self._delta(calls.pop(0).arguments)
        said_nothing = output.finish_reason and not (self._item or calls)
        if output.content or said_nothing:
            yield from self._open("message", role="assistant", content=[])
        if self._item.get("type") == "message" and (output.content or output.logprobs):
            yield self._delta(output.content, logprob_entries(output.logprobs))
        for call in calls:
            yield from self._close("completed")
            yield from self._open("function_call", call_id=call.id, name=call.name, arguments="")
            if call.arguments:
                yield self._delta(call.arguments)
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

    def error(self, error: RequestError) -> Event:
        """An error event. It also has the chat API's `error`, on which OpenAI's client raises."""
        details = {"message": error.message, "code": error.code, "param": error.param}
        return self._event("", **details, **error_body(error)) | {"type": "error"}

    def _open(self, kind: str, **fields: Any) -> Iterator[Event]:
        if self._item.get("type") == kind:
            return
        yield from self._close("completed")
        item_id = f"{ID_PREFIXES[kind]}_{uuid.uuid4().hex}"
        self._item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._text, self._logprobs = "", []
        yield self._event("output_item.added", output_index=len(self._done), item=self._item)
        if kind != "function_call":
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
        if kind == "function_call":
            yield self._item_event(done, name=self._item["name"], arguments=self._text)
            item = self._item | {"status": status, "arguments": self._text}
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
        if self._item["type"] != "function_call":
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
