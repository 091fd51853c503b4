"""POST /v1/responses. Nothing is stored, so a request carries its whole conversation."""

import time
import uuid
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic import Field, field_validator

from chiasm.gateway.api.controls import ChatFields, read_format
from chiasm.gateway.api.fields import Fields, Limit
from chiasm.gateway.api.openai.messages import CalledFunction, Message, Part, as_parts, read_parts
from chiasm.gateway.api.openai.response_events import ResponseEvents
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.api.unsupported import NOTHING_STORED
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Job
from chiasm.gateway.result import Delta, ToolCall
from chiasm.runtime.errors import InvalidRequest


class FunctionCall(CalledFunction):
    call_id: str = ""


class FunctionResult(Fields):
    call_id: str = ""
    output: list[Part]

    _parts = field_validator("output", mode="before")(as_parts)


class PastReasoning(Fields):
    content: list[Part] = []
    summary: list[Part] = []


class TextOptions(Fields):
    format: dict[str, Any] = {"type": "text"}
    verbosity: str = "medium"


class ResponsesRequest(ChatFields):
    input: list[dict[str, Any]] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    text: TextOptions = TextOptions()
    include: list[str] = []
    metadata: dict[str, str] = {}
    n: int = Field(1, ge=1, le=1)

    @field_validator("input", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _plain_text(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    def job(self, model: ServedModel) -> Job:
        answer_format = self.answer_format(read_format(self.text.format, "text.format"))
        chat_spec = self.chat_spec(model, self._turns(), answer_format=answer_format)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        limit = self.max_output_tokens or self.max_tokens
        sampling = self.sampling(model, limit, self.top_logprobs if wants_logprobs else None)
        job = chat_spec.job(model, sampling, self.output_rules(model))
        if self.text.verbosity != "medium":
            job = replace(job, ignored=(*job.ignored, "text.verbosity"))
        return self.completed(job, param="input")

    def _turns(self) -> list[Turn]:
        """The input as turns. An assistant's reasoning, message and calls merge into one turn."""
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        for index, item in enumerate(self.input):
            turn = _turn(item, f"input[{index}]")
            last = turns[-1] if turns else None
            if last and last.role == turn.role == "assistant" and not turn.reasoning:
                calls = [*last.tool_calls, *turn.tool_calls]
                turns[-1] = replace(last, parts=[*last.parts, *turn.parts], tool_calls=calls)
            else:
                turns.append(turn)
        return turns

    def echo(self, job: Job) -> dict[str, Any]:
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
            "store": False,
            "temperature": 1 if sampling.temperature is None else sampling.temperature,
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "text": {"format": self.text.format},
            "tool_choice": choice["type"] if len(choice) == 1 else choice,
            "tools": [{"type": "function"} | tool for tool in tools],
        }


def _turn(item: dict[str, Any], param: str) -> Turn:
    # A reference may come with no type.
    match item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
        case "item_reference":
            raise InvalidRequest(
                f"{param} refers to an earlier item. {NOTHING_STORED}",
                param,
                "unsupported_parameter",
            )
        case "message":
            return Message.parse(item, param).turn(param)
        case "function_call":
            call = FunctionCall.parse(item, param)
            return Turn(
                "assistant", [], tool_calls=[ToolCall(0, call.arguments, call.call_id, call.name)]
            )
        case "function_call_output":
            result = FunctionResult.parse(item, param)
            parts = read_parts(result.output, f"{param}.output")
            return Turn("tool", parts, tool_call_id=result.call_id)
        case "reasoning":
            past = PastReasoning.parse(item, param)
            text = "".join(part.text or "" for part in past.content or past.summary)
            return Turn("assistant", [], reasoning=text)
    raise InvalidRequest(
        f"{param}: An item must be a message, reasoning, a function_call or its output.",
        f"{param}.type",
        "unsupported_parameter",
    )


async def handle(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(ResponsesRequest.parse, body)
    job = await responder.work_on_body(request.job, pipeline.model)
    events = ResponseEvents(request.echo(job), responder.ctx)

    if not request.stream:
        result = await pipeline.run(job, responder.ctx)

        def reply() -> dict[str, Any]:
            *_, last = events.of(result, result.choices[0])
            return dict(last["response"])

        await responder.send_built(reply, result.num_values)
        return

    responder.error_event = events.error
    async with responder.keeping_alive(), aclosing(pipeline.generate(job, responder.ctx)) as steps:
        async for step in steps:
            if isinstance(step, Delta):
                for event in events.of(step.so_far, step.output):
                    await responder.send_event(event, event["type"])
