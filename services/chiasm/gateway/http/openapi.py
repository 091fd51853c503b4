"""/openapi.json. Request bodies come from the classes that parse them, so the two cannot differ."""

import re
from typing import Any, TypeAlias

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from chiasm import __version__
from chiasm.gateway.api.anthropic.request import MessagesRequest
from chiasm.gateway.api.batch_request import BatchRequest
from chiasm.gateway.api.openai.chat import ChatRequest
from chiasm.gateway.api.openai.completions import CompletionRequest
from chiasm.gateway.api.openai.responses import ResponsesRequest
from chiasm.gateway.api.pooling.embeddings import EmbeddingRequest
from chiasm.gateway.api.pooling.scores import RerankRequest, ScoreRequest
from chiasm.gateway.api.tokenize import DetokenizeRequest

Post: TypeAlias = tuple[str, list[type[BaseModel]]]  # a summary, and the bodies that it takes

RERANK: Post = ("Sort documents by their relevance to a query", [RerankRequest])
SCORE: Post = ("Score pairs of a query and a document", [ScoreRequest])
POSTS: dict[str, Post] = {
    "/v1/chat/completions": ("Chat, in OpenAI's format", [ChatRequest]),
    "/v1/responses": ("Chat, in OpenAI's responses format", [ResponsesRequest]),
    "/v1/completions": ("Continue raw text or token ids", [CompletionRequest]),
    "/v1/messages": ("Chat, in Anthropic's format", [MessagesRequest]),
    "/v1/messages/count_tokens": ("Count a message request's tokens", [MessagesRequest]),
    "/v1/embeddings": ("Embed texts, images or pages", [EmbeddingRequest]),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RERANK),
    **dict.fromkeys(("/score", "/v1/score"), SCORE),
    "/v1/batches": ("Start a batch from a stored file", [BatchRequest]),
    "/tokenize": ("A request's token ids", [ChatRequest, CompletionRequest]),
    "/detokenize": ("The text of token ids", [DetokenizeRequest]),
}
GETS = {
    "/v1/models": "The served names and adapters",
    "/v1/models/{name}": "One of them",
    "/version": "Chiasm's version",
}
# Routes with no JSON body, by their methods.
STORAGE = {
    "/v1/files": {"get": "List files", "post": "Upload a file, as multipart/form-data"},
    "/v1/files/{id}": {"get": "Describe a file", "delete": "Delete a file"},
    "/v1/files/{id}/content": {"get": "Download a file"},
    "/v1/responses/{id}": {"get": "A stored response", "delete": "Delete a stored response"},
    "/v1/responses/{id}/input_items": {"get": "List the items that a stored response answered"},
    "/v1/batches": {"get": "List batches"},
    "/v1/batches/{id}": {"get": "A batch's state"},
    "/v1/batches/{id}/cancel": {"post": "Cancel a batch"},
}
OPEN_GETS = {"/health": "Alive", "/ready": "Able to serve", "/metrics": "Prometheus metrics"}
RESPONSES = {
    "200": {"description": "The reply, or with `stream` its server-sent events"},
    "default": {"description": "An `error` with a message, type, param and code"},
}
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def openapi_document() -> dict[str, Any]:
    kinds = dict.fromkeys(kind for _, kinds in POSTS.values() for kind in kinds)
    references, definitions = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, Any] = {}
    for route, (summary, bodies) in POSTS.items():
        schema = {"anyOf": [references[kind, "validation"] for kind in bodies]}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[route] = {"post": {"summary": summary, "requestBody": body, "responses": RESPONSES}}
    for route, summary in (GETS | OPEN_GETS).items():
        security: dict[str, Any] = {"security": []} if route in OPEN_GETS else {}
        paths[route] = {"get": {"summary": summary, "responses": RESPONSES, **security}}
    for route, methods in STORAGE.items():
        for method, summary in methods.items():
            paths.setdefault(route, {})[method] = {"summary": summary, "responses": RESPONSES}
    for route, item in paths.items():
        for name in re.findall(r"{(\w+)}", route):
            text = {"type": "string"}
            item["parameters"] = [{"name": name, "in": "path", "required": True, "schema": text}]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Chiasm", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": KEYS},
        "security": [{name: []} for name in KEYS],
    }
