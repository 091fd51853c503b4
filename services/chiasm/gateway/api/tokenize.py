"""POST /tokenize and /detokenize, as in vLLM. Media is measured, but not decoded or encoded."""

from typing import Any

from chiasm.gateway.api.fields import Fields, check_token_ids
from chiasm.gateway.api.openai.chat import ChatRequest
from chiasm.gateway.api.openai.completions import CompletionRequest
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.api.shortening import conversation_of
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.request import Prompt
from chiasm.runtime.errors import InvalidRequest


class DetokenizeRequest(Fields):
    model: str = ""
    tokens: list[int]

    def text(self, model: ServedModel) -> str:
        check_token_ids(model, self.tokens, "tokens")
        return model.tokenizer.decode(self.tokens)


async def detokenize(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(DetokenizeRequest.parse, body)
    text = await responder.work_on_body(request.text, pipeline.model)
    await responder.send_built(lambda: {"prompt": text}, len(request.tokens))


async def handle(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    if body.get("prompt") is None:
        chat = await responder.work_on_body(ChatRequest.parse, body)
        spec, _ = await conversation_of(chat, pipeline, responder)
        prompt = chat.completed_prompt(await responder.work_on_body(spec.prompt, pipeline.model))
    else:
        prompt = await responder.work_on_body(_raw_prompt, pipeline.model, body)
    tokens = await pipeline.token_ids(prompt, responder.ctx)
    reply = {"count": len(tokens), "max_model_len": pipeline.decoder_description().max_model_len}
    await responder.send_built(lambda: reply | {"tokens": tokens}, len(tokens))


def _raw_prompt(model: ServedModel, body: dict[str, Any]) -> Prompt:
    completion = CompletionRequest.parse(body)
    prompt, *others = completion.prompts(model)
    if others:
        raise InvalidRequest("Give one prompt, not a list.", "prompt")
    return prompt
