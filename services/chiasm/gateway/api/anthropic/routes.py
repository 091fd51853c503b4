"""POST /v1/messages and /v1/messages/count_tokens"""

from contextlib import aclosing
from typing import Any

from chiasm.gateway.api.anthropic import replies
from chiasm.gateway.api.anthropic.context_management import applied_edits
from chiasm.gateway.api.anthropic.request import MessagesRequest
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.api.shortening import conversation_of
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.result import Delta, Result, Started


async def create(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(MessagesRequest.parse, body)
    spec, shortened = await conversation_of(request, pipeline, responder)
    job = await responder.work_on_body(request.job, pipeline.model, spec)
    report = {}
    if request.context_management.edits:
        report = {"context_management": {"applied_edits": applied_edits(shortened)}}

    def message(result: Result) -> dict[str, Any]:
        origin = {"system_fingerprint": responder.ctx.system_fingerprint}
        return replies.message(request.model, result) | origin

    if not request.stream:
        result = await pipeline.run(job, responder.ctx)
        await responder.send_built(lambda: message(result) | report, result.num_values)
        return

    events = replies.MessageEvents()
    async with responder.keeping_alive(), aclosing(pipeline.generate(job, responder.ctx)) as steps:
        async for step in steps:
            if isinstance(step, Started):
                empty = Result(step.prompt_token_ids, [], step.num_cached_tokens)
                start = {"type": "message_start", "message": message(empty)}
                await responder.send_event(start, "message_start")
            elif isinstance(step, Delta):
                for event in events.of(step.so_far, step.output):
                    if event["type"] == "message_delta":
                        event.update(report)
                    await responder.send_event(event, event["type"])


async def count_tokens(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(MessagesRequest.parse, body)
    spec, shortened = await conversation_of(request, pipeline, responder)
    prompt = request.completed_prompt(await responder.work_on_body(spec.prompt, pipeline.model))
    count = len(await pipeline.token_ids(prompt, responder.ctx))
    reply: dict[str, Any] = {"input_tokens": count}
    if request.context_management.edits:
        original = count + shortened.thinking.num_tokens + shortened.tool_uses.num_tokens
        reply["context_management"] = {"original_input_tokens": original}
    await responder.send_built(lambda: reply, 1)
