"""POST /v1/responses"""

import time
import uuid
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic import Field, PrivateAttr, field_validator

from chiasm.gateway.api.controls import ChatFields, read_format
from chiasm.gateway.api.fields import Fields, Limit
from chiasm.gateway.api.openai.response_events import ResponseEvents
from chiasm.gateway.api.openai.response_items import turns_of
from chiasm.gateway.api.openai.response_tools import Toolbox, as_function
from chiasm.gateway.api.responder import LARGE_REPLY_VALUES, Responder
from chiasm.gateway.api.shortening import conversation_of
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt.chat_spec import ChatSpec, Tool, ToolChoice
from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Job
from chiasm.gateway.result import Delta
from chiasm.gateway.stored_turn import StoredTurn
from chiasm.runtime.concurrency import in_thread_if
from chiasm.runtime.errors import InvalidRequest


class TextOptions(Fields):
    format: dict[str, Any] = {"type": "text"}
    verbosity: str = "medium"


class ResponsesRequest(ChatFields):
    input: list[dict[str, Any]] = []
    previous_response_id: str = ""
    store: bool | None = Field(None, strict=True)
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    text: TextOptions = TextOptions()
    include: list[str] = []
    metadata: dict[str, str] = {}
    n: int = Field(1, ge=1, le=1)
    _stored: StoredTurn = PrivateAttr()
    _toolbox: Toolbox = PrivateAttr(default_factory=Toolbox)

    @field_validator("input", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _plain_text(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @classmethod
    def after(cls, stored: StoredTurn, body: dict[str, Any]) -> "ResponsesRequest":
        """The request, with the stored items that it refers to."""
        request = cls.parse(body)
        request._stored, request.input = stored, list(map(stored.resolved, request.input))
        if not (request.input or stored.earlier):
            raise InvalidRequest("input: Give a string or some items.", "input")
        for index, tool in enumerate(request.tools):
            request._toolbox.add(tool, f"tools[{index}]")
        return request

    def conversation(self, model: ServedModel) -> ChatSpec:
        earlier = [(item, "previous_response_id") for item in self._stored.earlier]
        own = [(item, f"input[{index}]") for index, item in enumerate(self.input)]
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        answer_format = self.answer_format(read_format(self.text.format, "text.format"))
        spec = self.chat_spec(model, turns + turns_of(earlier + own), answer_format=answer_format)
        return replace(spec, ignored=(*spec.ignored, *self._toolbox.hosted))

    def answer_room(self, context: int) -> int:
        return self.max_output_tokens or super().answer_room(context)

    def job(self, model: ServedModel, spec: ChatSpec) -> Job:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        limit = self.max_output_tokens or self.max_tokens
        sampling = self.sampling(model, limit, self.top_logprobs if wants_logprobs else None)
        job = spec.job(model, sampling, self.output_rules(model))
        if self.text.verbosity != "medium":
            job = replace(job, ignored=(*job.ignored, "text.verbosity"))
        return self.completed(job, param="input")

    def events(self, job: Job, responder: Responder) -> ResponseEvents:
        return ResponseEvents(self._echo(job), responder.ctx, self._toolbox.origins)

    def _tools(self) -> list[Tool]:
        return self._toolbox.tools

    def _tool_choice(self, given: dict[str, Any]) -> ToolChoice:
        return super()._tool_choice(as_function(given))

    def _echo(self, job: Job) -> dict[str, Any]:
        """The part of a response that repeats its request."""
        choice = self.tool_choice
        tools = [tool.get("function") or tool for tool in self.tools]
        sampling = job.sampling
        return {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": self.previous_response_id or None,
            "store": self._stored.is_wanted,
            "truncation": self.truncation,
            "temperature": 1 if sampling.temperature is None else sampling.temperature,
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "text": {"format": self.text.format},
            "tool_choice": choice["type"] if len(choice) == 1 else choice,
            "tools": [{"type": "function"} | tool for tool in tools],
        }


async def handle(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    stored = responder.ctx.stored_turn
    assert stored
    request = await responder.work_on_body(ResponsesRequest.after, stored, body)
    spec, _ = await conversation_of(request, pipeline, responder)
    job = await responder.work_on_body(request.job, pipeline.model, spec)
    events = request.events(job, responder)

    if not request.stream:
        result = await pipeline.run(job, responder.ctx)
        is_large = result.num_values > LARGE_REPLY_VALUES
        *_, last = await in_thread_if(is_large, list, events.of(result, result.choices[0]))
        response = last["response"]
        response["store"] = await stored.keep(request.input, response)
        await responder.send_built(lambda: response, result.num_values)
        return

    responder.error_events = events.error
    async with responder.keeping_alive(), aclosing(pipeline.generate(job, responder.ctx)) as steps:
        async for step in steps:
            if isinstance(step, Delta):
                for event in events.of(step.so_far, step.output):
                    # It is stored before its last event, after which a client may refer to it.
                    if (response := event.get("response")) and response["usage"]:
                        response["store"] = await stored.keep(request.input, response)
                    await responder.send_event(event, event["type"])
