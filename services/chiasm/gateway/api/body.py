"""Parses request bodies as JSON, leniently and whatever their content type."""

import json
import math
import re
from typing import Any, NoReturn

from chiasm.gateway.api.long_text import ElidedJson
from chiasm.runtime.errors import InvalidRequest, TooLarge

# Values are limited as well as bytes, since a tiny JSON value takes some fifty times its size once
# parsed.
MAX_VALUES = 1_000_000
SURROGATE = re.compile("[\ud800-\udfff]")


def parse_body(body: bytes | bytearray, max_depth: int) -> dict[str, Any]:
    elided = ElidedJson(body)
    try:
        value = _load(elided.json, max_depth)
    except InvalidRequest:
        # Parse the real body, so that the error's line and column are the client's.
        value = _load(body, max_depth)
    cleaned: dict[str, Any] = _clean(value, max_depth, max_depth, elided)
    return cleaned


def _load(body: bytes | bytearray, max_depth: int) -> dict[str, Any]:
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise TooLarge(f"The body has more than {MAX_VALUES:,} commas and brackets.")
    try:
        # Not strict: a line break typed inside a string, as in wrapped base64, is unambiguous.
        value = json.loads(body, parse_constant=_refuse_constant, parse_float=_finite, strict=False)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except json.JSONDecodeError as error:
        raise _invalid(f"{error.msg} at line {error.lineno}, column {error.colno}") from None
    except UnicodeDecodeError as error:
        raise _invalid(f"byte {error.start} is not {error.encoding.upper()}") from None
    except ValueError:
        raise _invalid("a number has too many digits") from None
    if not isinstance(value, dict):
        raise _invalid("it must be an object")
    return value


def _clean(value: Any, depth_left: int, max_depth: int, elided: ElidedJson) -> Any:
    """Checks the depth, restores the elided text, and replaces lone surrogates.

    JavaScript leaves those when it slices an emoji, and they have no UTF-8 form.
    """
    if isinstance(value, str):
        return elided.restore(value if value.isascii() else SURROGATE.sub("\ufffd", value))
    if not isinstance(value, dict | list):
        return value
    if not depth_left:
        raise _too_deep(max_depth)
    if isinstance(value, list):
        return [_clean(item, depth_left - 1, max_depth, elided) for item in value]
    return {
        _clean(k, 0, 0, elided): _clean(v, depth_left - 1, max_depth, elided)
        for k, v in value.items()
    }


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise _invalid("a number is too large")
    return number


def _refuse_constant(name: str) -> NoReturn:
    raise _invalid(f"{name} is not a JSON number")


def _too_deep(max_depth: int) -> InvalidRequest:
    return InvalidRequest(f"The body nests deeper than {max_depth} levels.", code="invalid_json")


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"The body is not a valid JSON request: {problem}.", code="invalid_json")
