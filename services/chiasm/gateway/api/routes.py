"""The routes that do work, and which of them a model can serve."""

from chiasm.gateway.api import tokenize
from chiasm.gateway.api.anthropic import routes as anthropic
from chiasm.gateway.api.openai import chat, completions, responses
from chiasm.gateway.api.pooling import embeddings, scores
from chiasm.runtime.errors import InvalidRequest

GENERATING = {
    "/v1/chat/completions": chat.handle,
    "/v1/responses": responses.handle,
    "/v1/completions": completions.handle,
    "/v1/messages": anthropic.create,
    "/v1/messages/count_tokens": anthropic.count_tokens,
}
EMBEDDING = {"/v1/embeddings": embeddings.handle}
SCORING = dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), scores.rerank)
SCORING |= dict.fromkeys(("/score", "/v1/score"), scores.score)
OF_ANY_MODEL = {"/tokenize": tokenize.handle, "/detokenize": tokenize.detokenize}
WORK_ROUTES = GENERATING | EMBEDDING | SCORING | OF_ANY_MODEL
# By the model's task, as vLLM names it.
ROUTES_OF = {
    "generate": GENERATING,
    "embed": EMBEDDING | SCORING,
    "token_embed": SCORING,
    "classify": SCORING,
}


def check_route(route: str, name: str, task: str | None) -> None:
    if task and route not in ROUTES_OF[task] and route not in OF_ANY_MODEL:
        own = ", ".join(ROUTES_OF[task])
        raise InvalidRequest(
            f"The model {name} cannot serve {route}. It serves {own}.", "model", "unsupported_route"
        )
