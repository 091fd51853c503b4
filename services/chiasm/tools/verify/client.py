"""Questions to any OpenAI-compatible server, and how far two answers are apart."""

import base64
import json
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from io import BytesIO
from typing import Any, TypeAlias
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from PIL.Image import Image

from chiasm.tools.verify.report import Failure

TIMEOUT_S = 600
ANSWER_TOKENS, ALTERNATIVES = 8, 5
MAX_REPLY_BYTES = 16 * 1024**2

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    body: Json
    counts: Mapping[str, int]  # from Chiasm's Server-Timing header

    @property
    def message(self) -> Json:
        return dict(self.body["choices"][0]["message"])

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def steps(self) -> list[Json]:
        """Each token with its log-probability and its likeliest alternatives."""
        if not (steps := (self.body["choices"][0].get("logprobs") or {}).get("content")):
            raise Failure("the server gave no log-probabilities")
        return list(steps)

    @property
    def num_prompt_tokens(self) -> int:
        return int(self.body["usage"]["prompt_tokens"])

    @property
    def num_cached_tokens(self) -> int:
        return int((self.body["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0))


class Server:
    def __init__(self, url: str, api_key: str, model: str = "") -> None:
        """Asks for the first model that the server lists, unless it lists `model`."""
        self.url, self._api_key = url.rstrip("/").removesuffix("/v1"), api_key
        with self._open("/v1/models") as reply:
            cards = _read_json(reply)["data"]
        self.card: Json = next((card for card in cards if card["id"] == model), cards[0])

    @property
    def takes(self) -> list[str]:
        """The kinds of media that the model takes. A server that does not say is sent images."""
        return list(self.card.get("input_modalities") or ["image"])

    def ask(
        self, messages: Sequence[Json], headers: Mapping[str, str] | None = None, **fields: Any
    ) -> Answer:
        with self._open("/v1/chat/completions", self._body(messages, fields), headers) as reply:
            counts = re.findall(r"([\w-]+);desc=(\d+)", reply.headers.get("server-timing", ""))
            return Answer(_read_json(reply), {name: int(count) for name, count in counts})

    def post(self, route: str, body: Json, headers: Mapping[str, str] | None = None) -> Json:
        with self._open(route, {"model": self.card["id"]} | body, headers) as reply:
            return _read_json(reply)

    def stream(self, messages: Sequence[Json], **fields: Any) -> Answer:
        """Streams an answer, and joins its chunks."""
        body = self._body(messages, fields | {"stream": True})
        with self._open("/v1/chat/completions", body) as reply:
            events = re.findall(rb"^data: (.*)$", reply.read(MAX_REPLY_BYTES), re.MULTILINE)
        if events[-1:] != [b"[DONE]"]:
            raise Failure("the stream did not end with [DONE]")
        chunks = list(map(json.loads, events[:-1]))
        if errors := [chunk["error"] for chunk in chunks if "error" in chunk]:
            raise Failure(f"the stream broke: {errors[0]}")
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        steps = [step for c in choices for step in (c.get("logprobs") or {}).get("content") or ()]
        whole = {"message": {"content": text}, "logprobs": {"content": steps}}
        return Answer({"choices": [whole]}, {})

    def _body(self, messages: Sequence[Json], fields: Json) -> Json:
        greedy = {"temperature": 0, "max_tokens": ANSWER_TOKENS}
        scored = {"logprobs": True, "top_logprobs": ALTERNATIVES}
        return {"model": self.card["id"], "messages": messages} | greedy | scored | fields

    @contextmanager
    def _open(
        self, route: str, body: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[HTTPResponse]:
        url, data = self.url + route, json.dumps(body).encode() if body else None
        try:
            request = Request(url, data, {"Content-Type": "application/json", **(headers or {})})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with urlopen(request, timeout=TIMEOUT_S) as reply:
                yield reply
        except HTTPError as error:
            said = error.read(300).decode(errors="replace")
            raise Failure(f"{url} answered {error.code}: {said}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise Failure(f"cannot ask {url}: {error}") from None


def user(*parts: str | Image, detail: str = "auto") -> Json:
    def part(item: str | Image) -> Json:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        item.save(file := BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": detail}}

    return {"role": "user", "content": list(map(part, parts))}


def distance(one: Answer, other: Answer) -> tuple[float, int]:
    """Two answers' mean difference in log-probability, and how many first tokens they share.

    Rounding may tip a near tie, after which two right answers go their own ways. So they are
    compared up to and with the first step at which they part.
    """
    differences: list[float] = []
    num_equal = 0
    for own, theirs in zip(one.steps, other.steps, strict=False):
        # Servers spell tokens differently, so the alternatives are matched by their rank.
        ranked = (sorted(t["logprob"] for t in s["top_logprobs"])[::-1] for s in (own, theirs))
        difference = statistics.fmean(abs(a - b) for a, b in zip(*ranked, strict=False))
        if _spelling(own) != _spelling(theirs):
            gap = min(_behind(own, theirs), _behind(theirs, own))
            return max(gap, statistics.fmean([*differences, difference])), num_equal
        differences.append(difference)
        num_equal += 1
    return statistics.fmean(differences), num_equal


def _behind(chosen: Json, step: Json) -> float:
    """How far one server's token was from being chosen in the other's step."""
    scores = [t["logprob"] for t in step["top_logprobs"] if _spelling(t) == _spelling(chosen)]
    return float(step["logprob"] - max(scores, default=-math.inf))


def _spelling(token: Json) -> str:
    """Servers write a part of a character as nothing, or as the replacement character."""
    return str(token["token"]).replace("\ufffd", "")


def _read_json(reply: HTTPResponse) -> Json:
    return dict(json.loads(reply.read(MAX_REPLY_BYTES)))
