"""The lines of a batch's input and output, for /v1/batches and for `chiasm run-batch`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO

from chiasm.runtime.digest import digest
from chiasm.runtime.errors import StartupError

ROUTES = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/completions",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
)
FORMAT_VERSION = 2  # of the output; version 1 does not say what an answer was made from
LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@dataclass
class Line:
    number: int
    id: str  # follows the text, so a line may move between two runs
    custom_id: str | None = None
    route: str = ROUTES[0]
    body: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # why it cannot be sent
    files: dict[str, str] = field(default_factory=dict)  # the hash of each that it has read

    def result(self, status: int, request_id: str, body: Any) -> dict[str, Any]:
        response = {"status_code": status, "request_id": request_id, "body": body}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": None}

    def provenance(self, weights: str | None) -> dict[str, Any]:
        """What `chiasm run-batch` adds to a result, to tell later whether it still holds."""
        return {"chiasm": {"version": FORMAT_VERSION, "weights_id": weights, "files": self.files}}

    def failure(self, code: str, problem: str) -> dict[str, Any]:
        error = {"code": code, "message": f"Line {self.number}: {problem}.", "line": self.number}
        return {"id": self.id, "custom_id": self.custom_id, "response": None, "error": error}


def is_answer(result: dict[str, Any]) -> bool:
    return bool(result["response"]) and result["response"]["status_code"] == 200


def read_lines(path: Path) -> Iterator[Line]:
    try:
        with path.open("rb") as file:
            for number, text in numbered_texts(file):
                yield parse_line(number, text)
    except ValueError as error:
        raise StartupError(f"{path} {error}") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def numbered_texts(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Raises ValueError with what is wrong with the whole file."""
    try:
        for number, text in enumerate(TextIOWrapper(file, "utf-8-sig"), 1):
            if number == 1 and text.lstrip().startswith("["):
                raise ValueError("is a JSON array; save one request on each line")
            if text.strip():
                yield number, text.strip()
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text; save it as that") from None


def as_text(result: dict[str, Any]) -> bytes:
    """Escapes what JSON allows in a string but `str.splitlines` takes for a line's end."""
    text = json.dumps(result, ensure_ascii=False).translate(LINE_ENDS)
    return f"{text}\n".encode(errors="backslashreplace")


def parse_line(number: int, text: str, usual_route: str = ROUTES[0]) -> Line:
    line = Line(number, f"batch_req_{digest(text).hex()[:32]}")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        line.problem = f"it is not one whole JSON value ({getattr(error, 'msg', 'too large')})"
        return line
    if not isinstance(fields, dict) or not isinstance(fields.get("custom_id"), str):
        line.problem = "it must be an object whose custom_id is a string"
        return line
    line.custom_id, line.route = fields["custom_id"], fields.get("url", usual_route)
    if line.route not in ROUTES or fields.get("method", "POST") != "POST":
        line.problem = f"its method must be POST, and its url one of {', '.join(ROUTES)}"
    elif not isinstance(body := fields.get("body"), dict):
        line.problem = "its body must be an object"
    elif body.get("stream"):
        line.problem = "a batch cannot stream; take stream out"
    else:
        line.body = body
    return line
