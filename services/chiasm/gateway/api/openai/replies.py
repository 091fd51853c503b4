"""The pieces of a reply that several routes share."""

import time
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from chiasm.gateway.api.fields import StreamOptions
from chiasm.gateway.api.responder import Responder, to_json
from chiasm.gateway.result import Result, ScoredToken

# The placeholder for a token's text in a chunk that is serialised in advance.
TEXT = "\0"


def head(prefix: str, kind: str, model: str) -> dict[str, Any]:
    reply_id = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}


def usage(results: Iterable[Result]) -> dict[str, Any]:
    results = list(results)
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(result.num_completion_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(result.num_reasoning_tokens for result in results)
        },
    }


def logprob_entries(tokens: Iterable[ScoredToken]) -> list[dict[str, Any]]:
    def entry(token: ScoredToken) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    return [entry(t) | {"top_logprobs": list(map(entry, t.alternatives))} for t in tokens]


class Chunks:
    """The stream of chat and text completions."""

    def __init__(
        self, responder: Responder, fields: dict[str, Any], options: StreamOptions
    ) -> None:
        self._exchange = responder
        self._head = fields | ({"usage": None} if options.include_usage else {})
        self._options = options
        self._counting = options.include_usage and options.continuous_usage_stats

    @property
    def _fields(self) -> dict[str, Any]:
        return self._head | {"system_fingerprint": self._exchange.ctx.system_fingerprint}

    def text_sender(self, choice: dict[str, Any]) -> Callable[[str], Awaitable[None]] | None:
        """A fast sender for chunks that differ only in their text, which `choice` marks with TEXT.

        The rest is serialised once. Returns None if each chunk must carry its own usage.
        """
        if self._counting:
            return None
        event = to_json({**self._fields, "choices": [choice]})
        before, _, after = event.rpartition(to_json(TEXT))
        return lambda text: self._exchange.send_event(f"{before}{to_json(text)}{after}")

    async def send(self, choice: dict[str, Any], results: Iterable[Result], **more: Any) -> None:
        if self._counting:
            more["usage"] = usage(results)
        await self._exchange.send_event({**self._fields, "choices": [choice], **more})

    async def end(self, results: Iterable[Result]) -> None:
        if self._options.include_usage:
            await self._exchange.send_event(self._fields | {"choices": [], "usage": usage(results)})
        await self._exchange.send_event("[DONE]")
