"""A running embedder or reranker: whether every path through it gives the same scores."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from chiasm.tools.verify import drawings
from chiasm.tools.verify.client import Server, user
from chiasm.tools.verify.deployment import SIZES, tolerance_of
from chiasm.tools.verify.report import Failure, Report

QUERY = "Which city is the capital of France?"
TEXTS = ["Bread is made of flour and water.", "Paris is the capital of France.", "It may rain."]


def check_pooling(report: Report, server: Server, tolerance: float | None, *, sense: bool) -> None:
    """`sense` also demands that the model finds the answer, which random weights do not."""
    limit, documents = tolerance or tolerance_of(server), list[Any](TEXTS)
    if "image" in server.takes:
        pictures = (drawings.shapes(size, seed) for seed, size in enumerate(SIZES[:2]))
        documents += [{"content": user(picture, detail="low")["content"]} for picture in pictures]

    def scores(some: Sequence[Any], headers: Mapping[str, str] | None = None) -> list[float]:
        body = {"queries": QUERY, "documents": some, "cache_salt": secrets.token_hex(16)}
        return [item["score"] for item in server.post("/v1/score", body, headers)["data"]]

    with report.attempt("scores"):
        alone = [scores([document])[0] for document in documents]
        if len(set(alone)) < len(alone):
            raise Failure("different documents have the same score")
        if sense and max(alone) != alone[1]:
            raise Failure(f"for {QUERY!r}, it does not put {TEXTS[1]!r} first")
        report.add("scores", "pass", f"of {len(alone)} documents")
        for name, headers in (("batched", {}), ("inline embedding", {"x-chiasm-inline": "true"})):
            if headers and "image" not in server.takes:
                continue
            with report.attempt(name):
                pairs = zip(alone, scores(documents, headers), strict=True)
                if (apart := max(abs(one - other) for one, other in pairs)) > limit:
                    raise Failure(f"the scores differ by {apart:.2g}, and the limit is {limit:g}")
                report.add(name, "pass", f"the scores differ by {apart:.2g}")
