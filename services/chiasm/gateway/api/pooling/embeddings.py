"""POST /v1/embeddings"""

import base64
from functools import partial
from typing import Any, Literal

from pydantic import Field

from chiasm.gateway.api.fields import check_token_ids
from chiasm.gateway.api.openai import replies
from chiasm.gateway.api.openai.messages import Message
from chiasm.gateway.api.pooling import inputs
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.pipeline.pooling import Rows
from chiasm.gateway.prompt.pooling import Input
from chiasm.gateway.request import PoolJob
from chiasm.runtime.errors import InvalidRequest

MAX_INPUTS = 2048
# What a value counts against --max-held-bytes: about a quarter of its memory as the reply is built.
VALUE_BYTES = {"base64": 4, "float": 20}


class EmbeddingRequest(inputs.PoolingFields):
    input: Any = None
    messages: Any = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, lt=2**31)

    def jobs(self, pipeline: Pipeline) -> list[PoolJob]:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequest("Give either input or messages.", "input")
        field, given = ("messages", self.messages) if self.input is None else ("input", self.input)
        is_list = isinstance(given, list) and not (_is_ids(given) or _is_conversation(given))
        if is_list and not 0 < len(given) <= MAX_INPUTS:
            raise InvalidRequest(f"{field}: Give from 1 to {MAX_INPUTS} inputs.", field)
        named = {f"{field}[{n}]": v for n, v in enumerate(given)} if is_list else {field: given}
        items = [_read(value, param, pipeline) for param, value in named.items()]
        writer, dimensions = self.writer(pipeline), self.dimensions or 0
        return [self.job(partial(writer.alone, it), it, dimensions=dimensions) for it in items]


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first


def _read(value: Any, param: str, pipeline: Pipeline) -> Input:
    if _is_ids(value):
        check_token_ids(pipeline.model, value, param)
        return Input(param, token_ids=value)
    if _is_conversation(value):
        places = {f"{param}[{n}]": message for n, message in enumerate(value)}
        return Input(param, [Message.parse(m, place).turn(place) for place, m in places.items()])
    if value == "":
        raise InvalidRequest(f"{param}: It is empty.", param)
    return inputs.as_model_takes(inputs.read_item(value, param), pipeline)


async def handle(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(EmbeddingRequest.parse, body)
    jobs = await responder.work_on_body(request.jobs, pipeline)
    ctx, form = responder.ctx, request.encoding_format

    def keep(number: int, rows: Rows) -> Rows:
        inputs.hold(ctx, rows.size * VALUE_BYTES[form])
        return rows.ravel()

    vectors = await inputs.run_jobs(pipeline, ctx, jobs, keep)

    def reply() -> dict[str, Any]:
        written = (
            v.tolist() if form == "float" else base64.b64encode(v.data).decode() for v in vectors
        )
        data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(written)]
        origin = {"system_fingerprint": ctx.system_fingerprint, "usage": inputs.usage(ctx)}
        return replies.head("embd", "list", request.model) | origin | {"data": data}

    await responder.send_built(reply, sum(vector.size for vector in vectors))
