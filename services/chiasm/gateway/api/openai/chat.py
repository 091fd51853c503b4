"""POST /v1/chat/completions"""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from pydantic import Field

from chiasm.gateway.api.controls import ChatFields
from chiasm.gateway.api.fields import Limit
from chiasm.gateway.api.openai import replies
from chiasm.gateway.api.openai.messages import Message
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.api.shortening import conversation_of
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt.chat_spec import ChatSpec
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Job
from chiasm.gateway.result import Delta, Finished, Output, Result, Started, ToolCall
from chiasm.runtime.errors import InvalidRequest


class ChatRequest(ChatFields):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, model: ServedModel) -> ChatSpec:
        return self.chat_spec(
            model,
            [message.turn(f"messages[{index}]") for index, message in enumerate(self.messages)],
            answer_format=self.answer_format(),
            add_generation_prompt=self.add_generation_prompt,
            continuing=self.continue_final_message,
        )

    def answer_room(self, context: int) -> int:
        return self.max_completion_tokens or super().answer_room(context)

    def job(self, model: ServedModel, spec: ChatSpec) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = self.max_completion_tokens or self.max_tokens
        sampling = self.sampling(model, limit, self.top_logprobs if self.logprobs else None)
        return self.completed(spec.job(model, sampling, self.output_rules(model)))


async def handle(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(ChatRequest.parse, body)
    spec, _ = await conversation_of(request, pipeline, responder)
    job = await responder.work_on_body(request.job, pipeline.model, spec)
    if request.stream:
        await _stream(pipeline, responder, request, job)
    else:
        await _answer(pipeline, responder, request, job)


async def _answer(pipeline: Pipeline, responder: Responder, request: ChatRequest, job: Job) -> None:
    result = await pipeline.run(job, responder.ctx)

    def choice(output: Output) -> dict[str, Any]:
        omits_content = not output.content and (output.tool_calls or output.reasoning)
        message = {"role": "assistant", "content": None if omits_content else output.content}
        message |= {"refusal": None} | _reasoning(request, output)
        calls = {"tool_calls": list(map(_call, output.tool_calls))} if output.tool_calls else {}
        return _choice(request, output) | {"message": message | calls}

    def reply() -> dict[str, Any]:
        fields = replies.head("chatcmpl", "chat.completion", request.model)
        return (
            fields
            | _prompt_ids(request, result)
            | {
                "system_fingerprint": responder.ctx.system_fingerprint,
                "choices": list(map(choice, result.choices)),
                "usage": replies.usage([result]),
            }
        )

    await responder.send_built(reply, result.num_values)


async def _stream(pipeline: Pipeline, responder: Responder, request: ChatRequest, job: Job) -> None:
    fields = replies.head("chatcmpl", "chat.completion.chunk", request.model)
    chunks = replies.Chunks(responder, fields, request.stream_options)
    text_senders: dict[int, Callable[[str], Awaitable[None]] | None] = {}
    has_token_details = request.logprobs or request.return_token_ids

    async def open_choices(started: Started) -> None:
        result = Result(started.prompt_token_ids, [], started.num_cached_tokens)
        for index in range(job.num_choices):
            opening = {"index": index, "logprobs": None, "finish_reason": None}
            plain = opening | {"delta": {"content": replies.TEXT}}
            text_senders[index] = None if has_token_details else chunks.text_sender(plain)
            role = {"delta": {"role": "assistant", "content": ""}}
            await chunks.send(opening | role, [result], **_prompt_ids(request, result))

    async def send(result: Result, output: Output) -> None:
        more_than_text = output.reasoning or output.tool_calls or output.finish_reason
        if output.content and not more_than_text and (send_text := text_senders[output.index]):
            await send_text(output.content)
            return
        delta = _reasoning(request, output)
        if output.content:
            delta["content"] = output.content
        if output.tool_calls:
            delta["tool_calls"] = [{"index": c.index} | _call(c) for c in output.tool_calls]
        if delta or output.finish_reason or has_token_details:
            await chunks.send(_choice(request, output) | {"delta": delta}, [result])

    async with responder.keeping_alive(), aclosing(pipeline.generate(job, responder.ctx)) as events:
        async for event in events:
            if isinstance(event, Delta):
                await send(event.so_far, event.output)
            elif isinstance(event, Started):
                await open_choices(event)
            elif isinstance(event, Finished):
                await chunks.end([event.result])


def _choice(request: ChatRequest, output: Output) -> dict[str, Any]:
    choice: dict[str, Any] = {"index": output.index, "finish_reason": output.finish_reason}
    choice["logprobs"] = None
    if request.logprobs:
        choice["logprobs"] = {"content": replies.logprob_entries(output.logprobs), "refusal": None}
    if request.return_token_ids:
        choice["token_ids"] = output.token_ids
    return choice


def _reasoning(request: ChatRequest, output: Output) -> dict[str, Any]:
    """The reasoning under both of its field names, since clients read one or the other."""
    if not (output.reasoning and request.include_reasoning):
        return {}
    return {"reasoning": output.reasoning, "reasoning_content": output.reasoning}


def _call(call: ToolCall) -> dict[str, Any]:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _prompt_ids(request: ChatRequest, result: Result) -> dict[str, Any]:
    return {"prompt_token_ids": result.prompt_token_ids} if request.return_token_ids else {}
