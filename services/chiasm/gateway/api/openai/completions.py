"""POST /v1/completions. The prompt is raw: control tokens typed in it are control tokens."""

from collections import Counter
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from pydantic import Field

from chiasm.gateway.api.controls import FormatFields
from chiasm.gateway.api.fields import MAX_CHOICES, check_token_ids
from chiasm.gateway.api.openai import replies
from chiasm.gateway.api.prompt_group import PromptGroup
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt.chat_spec import constrained
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Job, Prompt
from chiasm.gateway.result import Delta, Output, Result
from chiasm.runtime.errors import InvalidRequest

ROUTING_PREFIX_LENGTH = 1024  # prompts that share a prefix this long go to the same decoder


class CompletionRequest(FormatFields):
    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    add_special_tokens: bool = True

    def jobs(self, model: ServedModel) -> list[Job]:
        if self.echo and self.logprobs is not None:
            raise InvalidRequest(
                "echo with logprobs is not supported.", "echo", "unsupported_parameter"
            )
        sampling = self.sampling(model, self.max_tokens, self.logprobs)
        rules = self.output_rules(model)
        if answer := self.answer_format():
            sampling, rules = constrained(sampling, rules, answer)
        return [self.completed(Job(prompt, sampling, rules)) for prompt in self.prompts(model)]

    def prompts(self, model: ServedModel) -> list[Prompt]:
        given = self.prompt
        if not isinstance(given, list) or not given or isinstance(given[0], int):
            given = [given]
        if len(given) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"Prompts times n is over {MAX_CHOICES}.", "prompt")
        prompts = []
        for content in given:
            if isinstance(content, list) and all(type(item) is int for item in content):
                check_token_ids(model, content, "prompt")
            elif not isinstance(content, str):
                raise InvalidRequest("prompt must be text, token ids, or a list of them.", "prompt")
            prompts.append(
                Prompt(
                    model.tokenizer.mark(content) if isinstance(content, str) else content,
                    routing_prefix=str(content[:ROUTING_PREFIX_LENGTH]),
                    add_special_tokens=self.add_special_tokens,
                    param="prompt",
                )
            )
        return prompts


async def handle(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    model = pipeline.model
    request = await responder.work_on_body(CompletionRequest.parse, body)
    fields = replies.head("cmpl", "text_completion", request.model)
    jobs = await responder.work_on_body(request.jobs, model)
    offsets: Counter[int] = Counter()  # characters so far, by choice

    def choice(number: int, result: Result, output: Output) -> dict[str, Any]:
        index, text = number * request.n + output.index, output.content
        entry: dict[str, Any] = {"index": index, "finish_reason": output.finish_reason}
        if index not in offsets:
            offsets[index] = 0
            text = _echo(model, jobs[number].prompt) + text if request.echo else text
            if request.return_token_ids:
                entry["prompt_token_ids"] = result.prompt_token_ids
        if request.return_token_ids:
            entry["token_ids"] = output.token_ids
        logprobs = None if request.logprobs is None else _logprobs(output, offsets[index])
        offsets[index] += sum(len(token.text) for token in output.logprobs)
        return entry | {"text": text, "logprobs": logprobs}

    if not request.stream:
        results = await PromptGroup(lambda n: pipeline.run(jobs[n], responder.ctx)).run_all(
            len(jobs)
        )

        def reply() -> dict[str, Any]:
            choices = [choice(i, r, output) for i, r in enumerate(results) for output in r.choices]
            origin = {"system_fingerprint": responder.ctx.system_fingerprint}
            return fields | origin | {"choices": choices, "usage": replies.usage(results)}

        await responder.send_built(reply, sum(result.num_values for result in results))
        return

    chunks = replies.Chunks(responder, fields, request.stream_options)
    so_far: dict[int, Result] = {}  # by prompt

    async def stream(number: int) -> None:
        async with aclosing(pipeline.generate(jobs[number], responder.ctx)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    so_far[number] = event.so_far
                    await chunks.send(choice(number, event.so_far, event.output), so_far.values())

    async with responder.keeping_alive():
        await PromptGroup(stream).run_all(len(jobs))
    await chunks.end(so_far.values())


def _echo(model: ServedModel, prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return model.tokenizer.unmark(prompt.content)
    return b"".join(map(model.tokenizer.token_bytes, prompt.content)).decode(errors="replace")


def _logprobs(output: Output, offset: int) -> dict[str, Any]:
    tokens = output.logprobs
    ends = accumulate((len(token.text) for token in tokens), initial=offset)
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{t.text: t.logprob for t in (*tok.alternatives, tok)} for tok in tokens],
        "text_offset": list(ends)[:-1],
    }
