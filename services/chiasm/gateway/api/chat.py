"""POST /v1/chat/completions"""

import time
import uuid
from dataclasses import replace
from typing import Any

from pydantic import Field

from chiasm.gateway.api.fields import GenerationFields, Limit, model_name
from chiasm.gateway.api.messages import Message
from chiasm.gateway.job import Job, Output, Result, ScoredToken
from chiasm.gateway.model import ServedModel
from chiasm.gateway.pipeline import Pipeline
from chiasm.gateway.prompt.conversation import render
from chiasm.gateway.web.exchange import Exchange


class ChatRequest(GenerationFields):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    mm_processor_kwargs: dict[str, Any] = {}

    def job(self, model: ServedModel) -> Job:
        turns = [message.turn(f"messages[{i}]") for i, message in enumerate(self.messages)]
        prompt = replace(
            render(model, turns, {}),
            cache_salt=self.cache_salt,
            media_options=self.mm_processor_kwargs,
        )
        limit = self.max_completion_tokens or self.max_tokens
        sampling = self.sampling(model, limit, self.top_logprobs if self.logprobs else None)
        return Job(prompt, sampling, self.output_rules(), self.n)


async def handle(pipeline: Pipeline, exchange: Exchange, body: dict[str, Any]) -> None:
    request = await exchange.work_on_body(ChatRequest.parse, body)
    name = model_name(pipeline.model, request.model)
    job = await exchange.work_on_body(request.job, pipeline.model)
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}

    def entry(token: ScoredToken) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    def choice(output: Output, key: str) -> dict[str, Any]:
        scored = [
            entry(token) | {"top_logprobs": list(map(entry, token.alternatives))}
            for token in output.logprobs
        ]
        return {
            "index": output.index,
            key: {"role": "assistant", "content": output.content},
            "logprobs": {"content": scored} if request.logprobs else None,
            "finish_reason": output.finish_reason,
        } | ({"token_ids": output.token_ids} if request.return_token_ids else {})

    if not request.stream:
        result = await pipeline.run(job, exchange.visit)
        reply = head | {"object": "chat.completion", "usage": usage(result)}
        reply["choices"] = [choice(output, "message") for output in result.choices]
        if request.return_token_ids:
            reply["prompt_token_ids"] = result.prompt_token_ids
        await exchange.send_json(reply)
        return

    head["object"] = "chat.completion.chunk"

    async def send(result: Result, output: Output) -> None:
        await exchange.send_event(head | {"choices": [choice(output, "delta")]})

    result = await pipeline.run(job, exchange.visit, send)
    if request.stream_options.include_usage:
        await exchange.send_event(head | {"choices": [], "usage": usage(result)})
    await exchange.send_event("[DONE]")


def usage(result: Result) -> dict[str, Any]:
    prompt, completion = len(result.prompt_token_ids), result.num_completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": result.num_cached_tokens},
    }
