"""Checks a structural tag that goes to xgrammar, before the engine sees it.

vLLM refuses JSON schemas that xgrammar would enforce only in part, but not inside such a tag.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import xgrammar
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

from chiasm.errors import InvalidRequest
from chiasm.grammars.walk import parts

SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+:? ")


def check_grammar(tag: str) -> None:
    try:
        schemas = list(_schemas(json.loads(tag)))
        for schema in schemas:
            list(parts(schema))  # raises if a chain of references is too long
        xgrammar.Grammar.from_structural_tag(tag)
    except Exception as error:  # the compiler raises RuntimeError and classes of its own
        reason = SOURCE_LOCATION.sub("", str(error)).strip().partition("\n")[0][:200]
        raise InvalidRequest(
            f"The schema does not compile: {reason}", code="invalid_schema"
        ) from None
    if any(map(has_xgrammar_unsupported_json_features, schemas)):
        raise InvalidRequest(
            "The grammar cannot enforce this schema. It has an unknown format, a length limit "
            "beside a pattern or format, or propertyNames or patternProperties beside properties.",
            code="invalid_schema",
        )


def _schemas(node: Any) -> Iterator[Any]:
    if isinstance(node, dict) and node.get("type") == "json_schema":
        yield node["json_schema"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _schemas(child)
