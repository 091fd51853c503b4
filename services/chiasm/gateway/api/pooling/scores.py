"""The rerank routes, and /score."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import AliasChoices, Field

from chiasm.gateway.api.openai import replies
from chiasm.gateway.api.pooling import inputs
from chiasm.gateway.api.responder import Responder
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.pipeline.pooling import Rows
from chiasm.gateway.prompt.pooling import Input, Writer
from chiasm.runtime.errors import InvalidRequest

MAX_DOCUMENTS = 1024


class ScoringFields(inputs.PoolingFields):
    max_tokens_per_query: inputs.TokenLimit = 0
    max_tokens_per_doc: inputs.TokenLimit = 0


class RerankRequest(ScoringFields):
    query: Any
    documents: list[Any]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True


class ScoreRequest(ScoringFields):
    queries: Any = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Any = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))


async def rerank(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(RerankRequest.parse, body)
    query = await responder.work_on_body(inputs.read_item, request.query, "query")
    documents = await responder.work_on_body(_read_all, request.documents, "documents")
    scores = await _score(pipeline, responder, request, [query], documents)

    def result(index: int) -> dict[str, Any]:
        text = "".join(part for part in documents[index].parts if isinstance(part, str))
        echo = {"document": {"text": text}} if request.return_documents else {}
        return {"index": index, "relevance_score": scores[index], **echo}

    def reply() -> dict[str, Any]:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
        used = inputs.usage(responder.ctx)
        return replies.head("rerank", "list", request.model) | {
            "system_fingerprint": responder.ctx.system_fingerprint,
            "results": list(map(result, best)),
            "usage": used,
            "meta": {"tokens": {"input_tokens": used["prompt_tokens"]}},  # Cohere's
        }

    await responder.send_built(reply, 4 * len(scores))


async def score(pipeline: Pipeline, responder: Responder, body: dict[str, Any]) -> None:
    request = await responder.work_on_body(ScoreRequest.parse, body)
    queries = await responder.work_on_body(_read_all, request.queries, "queries")
    documents = await responder.work_on_body(_read_all, request.documents, "documents")
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest("Give one query, or one for each document.", "queries")
    scores = await _score(pipeline, responder, request, queries, documents)
    reply = replies.head("score", "list", request.model) | {
        "system_fingerprint": responder.ctx.system_fingerprint,
        "data": [{"object": "score", "index": n, "score": s} for n, s in enumerate(scores)],
        "usage": inputs.usage(responder.ctx),
    }
    await responder.send_built(lambda: reply, 3 * len(scores))


def _read_all(given: Any, field: str) -> list[Input]:
    if not isinstance(given, list):
        return [inputs.read_item(given, field)]
    if not 0 < len(given) <= MAX_DOCUMENTS:
        raise InvalidRequest(f"{field}: Give from 1 to {MAX_DOCUMENTS}.", field)
    return [inputs.read_item(value, f"{field}[{n}]") for n, value in enumerate(given)]


async def _score(
    pipeline: Pipeline,
    responder: Responder,
    request: ScoringFields,
    queries: Sequence[Input],
    documents: Sequence[Input],
) -> list[float]:
    """Each document's score for the one query, or for its own."""
    writer, ctx = request.writer(pipeline), responder.ctx
    context = pipeline.decoder_description().max_model_len
    limits = (request.max_tokens_per_query, request.max_tokens_per_doc)
    queries, documents = [
        await responder.work_on_body(_limited, writer, items, min(limit, context))
        for items, limit in zip((queries, documents), limits, strict=True)
    ]
    job = partial(request.job, truncates=bool(request.max_tokens_per_doc))
    if writer.pooling.task == "classify":
        pairs = [(queries[n % len(queries)], document) for n, document in enumerate(documents)]
        jobs = [job(partial(writer.pair, *pair), *pair) for pair in pairs]
        return await inputs.run_jobs(pipeline, ctx, jobs, lambda _, rows: float(rows.item()))

    def keep_query(number: int, rows: Rows) -> Rows:
        inputs.hold(ctx, rows.nbytes)
        return _unit_length(rows)

    def similarity(number: int, rows: Rows) -> float:
        """The cosine or, with an embedding for each token, the sum of each query token's best."""
        return float((asked[number % len(asked)] @ _unit_length(rows).T).max(axis=1).sum())

    # Both sides must go through the template, or neither. Only a query has an instruction.
    queries, documents = (
        [inputs.as_model_takes(replace(item, is_plain=False), pipeline) for item in items]
        for items in (queries, documents)
    )
    jobs = [job(partial(writer.alone, query), query) for query in queries]
    asked = await inputs.run_jobs(pipeline, ctx, jobs, keep_query)
    write = replace(writer, instruction=None).alone
    jobs = [job(partial(write, document), document) for document in documents]
    return await inputs.run_jobs(pipeline, ctx, jobs, similarity)


def _limited(writer: Writer, items: Sequence[Input], limit: int) -> Sequence[Input]:
    return [writer.shortened([item], limit)[0][0] for item in items] if limit else items


def _unit_length(rows: Rows) -> Rows:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.maximum(lengths, 1e-12), np.float32)
