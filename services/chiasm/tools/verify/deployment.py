"""A running deployment: whether it sees, and whether every path through it gives one answer."""

import json
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import jsonschema

from chiasm.tools.verify import drawings
from chiasm.tools.verify.client import Answer, Json, Server, distance, user
from chiasm.tools.verify.report import Failure, Report

# On the mean difference of log-probabilities. Batches of other sizes round differently, and in
# bfloat16 a logit near 20 moves in steps of 0.125.
TOLERANCES = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.25}
SIZES = [(448, 336), (336, 448), (392, 392), (504, 280)]
QUESTION = "Describe the shapes and the colours in this picture."
SIGNS = ["Purple harbor", "Winter garden"]
# The second is all that Docling's models answer to.
SIGHT_QUESTIONS = ["What is written in this image?", "Convert this page to docling."]
SCHEMA = {
    "type": "object",
    "properties": {"shape": {"enum": ["round", "square"]}, "many": {"type": "boolean"}},
    "required": ["shape", "many"],
    "additionalProperties": False,
}
DIRECT: Json = {
    "reasoning_effort": "none",
    "max_tokens": 96,
    "logprobs": False,
    "top_logprobs": None,
}


class Deployment:
    """The checks of a running server. Each controls what is cached through its cache salt."""

    def __init__(self, report: Report, server: Server, tolerance: float | None) -> None:
        self._report, self._server = report, server
        self._tolerance = tolerance or tolerance_of(server)
        self._pictures = [drawings.shapes(size, seed) for seed, size in enumerate(SIZES)]
        self._questions = [user(picture, QUESTION, detail="low") for picture in self._pictures]
        if "image" not in server.takes:  # each is long enough to fill a block of the prefix cache
            self._questions = [user(f"Count on from {n}: {[*range(n, n + 40)]}") for n in range(4)]
        self._salt = _salt()

    def check(self, *, sight: bool) -> None:
        checks: dict[str, Callable[[str], None]] = {
            "sight": self._sight,
            "cached prefix": self._cached_prefix,
            "cached embedding": self._cached_embedding,
            "inline embedding": self._inline,
            "batched": self._batched,
            "second turn": self._second_turn,
            "streaming": self._streaming,
            "schema": self._schema,
            "tool": self._tool,
        }
        if "image" not in self._server.takes:
            for name in ("sight", "cached embedding", "inline embedding"):
                self._report.add(name, "skip", "the model takes no images")
                del checks[name]
        elif not sight:
            self._report.add("sight", "skip", "--no-sight")
            del checks["sight"]
        for name, check in checks.items():
            with self._report.attempt(name):
                check(name)

    @cached_property
    def _cold(self) -> list[Answer]:
        """Asks each question alone, with nothing cached."""
        return [self._server.ask([question], cache_salt=self._salt) for question in self._questions]

    def _sight(self, name: str) -> None:
        for text in SIGNS:
            said = []
            for question in SIGHT_QUESTIONS:
                message = user(drawings.sign(text), question, detail="low")
                said.append(self._server.ask([message], cache_salt=_salt(), **DIRECT).text)
                if text.lower() in said[-1].lower():
                    break
            else:
                raise Failure(f"shown {text!r}, it said {said[0][:100]!r}")
        self._report.add(name, "pass", f"it reads {' and '.join(map(repr, SIGNS))}")

    def _cached_prefix(self, name: str) -> None:
        cold, again = self._cold[:1], self._server.ask(self._questions[:1], cache_salt=self._salt)
        self._agree(name, cold, [again], f"{again.num_cached_tokens} tokens were cached")

    def _cached_embedding(self, name: str) -> None:
        """Another opening caches the embedding, and leaves no prefix that would cover it."""
        salt = _salt()
        self._server.ask([user("Look.", self._pictures[0], detail="low")], cache_salt=salt)
        answer = self._server.ask(self._questions[:1], cache_salt=salt)
        if answer.counts.get("encoded-units"):
            self._report.add(name, "skip", "it was encoded again, so Redis is absent, down or full")
        else:
            self._agree(name, self._cold[:1], [answer])

    def _inline(self, name: str) -> None:
        headers = {"x-chiasm-inline": "true"}
        answer = self._server.ask(self._questions[:1], headers, cache_salt=_salt())
        if answer.counts.get("inline-units"):
            self._agree(name, self._cold[:1], [answer])
        else:
            self._report.add(name, "skip", "the server did not say that it passed one inline")

    def _batched(self, name: str) -> None:
        """One request has the pictures encoded together. Then the engine gets all at once."""
        salt = _salt()
        if "image" in self._server.takes:
            self._server.ask([user("Look.", *self._pictures, detail="low")], cache_salt=salt)
        with ThreadPoolExecutor(len(self._questions)) as pool:
            answers = pool.map(lambda q: self._server.ask([q], cache_salt=salt), self._questions)
        self._agree(name, self._cold, list(answers))

    def _second_turn(self, name: str) -> None:
        reply = {"role": "assistant", "content": self._cold[0].text or "Shapes."}
        turns = [self._questions[0], reply, self._questions[1]]
        warm, cold = (self._server.ask(turns, cache_salt=s) for s in (self._salt, _salt()))
        self._agree(name, [cold], [warm], f"{warm.num_cached_tokens} tokens were cached")

    def _streaming(self, name: str) -> None:
        cold, streamed = self._cold[0], self._server.stream(self._questions[:1], cache_salt=_salt())
        if distance(cold, streamed)[1] == len(cold.steps) and streamed.text != cold.text:
            raise Failure(f"the same tokens came as {streamed.text!r}, not {cold.text!r}")
        self._agree(name, [cold], [streamed])

    def _schema(self, name: str) -> None:
        form = {"type": "json_schema", "json_schema": {"name": "shapes", "schema": SCHEMA}}
        self._valid(name, self._ask_directly(response_format=form).text)

    def _tool(self, name: str) -> None:
        tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
        answer = self._ask_directly(tools=[tool], tool_choice="required", parallel_tool_calls=False)
        calls = [call["function"] for call in answer.message.get("tool_calls") or ()]
        if [call["name"] for call in calls] != ["note"]:
            raise Failure(f"it did not make the one call that was required: {answer.message}")
        self._valid(name, calls[0]["arguments"])

    def _ask_directly(self, **fields: Any) -> Answer:
        fields = DIRECT | {"max_tokens": 256} | fields
        return self._server.ask(self._questions[:1], cache_salt=self._salt, **fields)

    def _valid(self, name: str, text: str) -> None:
        try:
            jsonschema.validate(json.loads(text), SCHEMA)
        except (ValueError, jsonschema.ValidationError):
            raise Failure(f"{text[:200]!r} does not fit the schema") from None
        self._report.add(name, "pass", text)

    def _agree(
        self, name: str, expected: Sequence[Answer], actual: Sequence[Answer], note: str = ""
    ) -> None:
        worst = max(distance(*pair)[0] for pair in zip(expected, actual, strict=True))
        self._report.within(name, "log-probabilities differ by", worst, self._tolerance, note)


def tolerance_of(server: Server) -> float:
    return TOLERANCES.get(server.card.get("dtype", ""), TOLERANCES["bfloat16"])


def _salt() -> str:
    return secrets.token_hex(16)
