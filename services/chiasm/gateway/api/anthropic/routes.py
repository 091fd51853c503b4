"""POST /v1/messages and /v1/messages/count_tokens"""

from contextlib import aclosing
from dataclasses import replace
from typing import Any

from chiasm.gateway.api.anthropic import replies
from chiasm.gateway.api.anthropic.request import MessagesRequest
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.result import Delta, Result, Started


async def create(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(MessagesRequest.parse, body)
    job = await responder.work_on_body(request.job, pipeline.model)

    def message(result: Result) -> dict[str, Any]:
        origin = {"system_fingerprint": responder.ctx.system_fingerprint}
        return replies.message(request.model, result) | origin

    if not request.stream:
        result = await pipeline.run(job, responder.ctx)
        await responder.send_built(lambda: message(result), result.num_values)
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
                    await responder.send_event(event, event["type"])


async def count_tokens(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    model = pipeline.model
    request = await responder.work_on_body(MessagesRequest.parse, body)
    prompt = await responder.work_on_body(lambda: request.conversation(model).prompt(model))
    prompt = replace(prompt, cache_salt=request.cache_salt, **request.prompt_fields())
    tokens = await pipeline.token_ids(prompt, responder.ctx)
    await responder.send_built(lambda: {"input_tokens": len(tokens)}, 1)
