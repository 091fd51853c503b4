"""Checks a schema in this process. Requests use the decoder's resource-limited check instead."""

from collections.abc import Mapping
from typing import Any

from chiasm.grammars.lark import refusal
from chiasm.grammars.schemas import enforceable
from chiasm.grammars.walk import SchemaError


def check_schema(schema: Mapping[str, Any], param: str) -> None:
    """Raises InvalidRequest unless the schema is valid and can be enforced in full."""
    try:
        enforceable(schema, strict=True)
    except SchemaError as error:
        raise refusal(f"{param} {error}", param) from None
