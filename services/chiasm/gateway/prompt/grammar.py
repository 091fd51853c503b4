"""What an answer must look like, as a structural tag. The decoder checks and compiles it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from chiasm.models.markup import ReasoningFormat, ToolFormat
from chiasm.runtime.errors import InvalidRequest

Format: TypeAlias = dict[str, Any]

MAX_GRAMMAR_BYTES = 512 * 1024
ANY_OBJECT = {"type": "object"}


def json_value(schema: Mapping[str, Any], param: str = "", *, strict: bool = False) -> Format:
    """JSON that fits the schema. `param` names the schema's field in the request, for errors."""
    origin = {"param": param, "strict": strict} if param else {}
    return {"type": "json_schema", "json_schema": schema, **origin}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def one_of(formats: Sequence[Format]) -> Format:
    return {"type": "or", "elements": formats}


def calls_with(markup: ToolFormat, arguments: Mapping[str, Format], *, several: bool) -> Format:
    """One call, or more. Each tool's arguments are a `json_value`."""
    number = [literal(":"), regex("[0-9]{1,4}")] if markup.numbered else []
    calls = one_of(
        [
            _sequence(
                literal(markup.call_begin + markup.name_prefix + name),
                *number,
                literal(markup.arguments_begin),
                value | {"style": "qwen_xml"} if markup.xml_arguments else value,
                literal(markup.call_end),
            )
            for name, value in arguments.items()
        ]
    )
    if several and markup.separator:
        more = {"type": "star", "content": _sequence(literal(markup.separator), calls)}
        calls = _sequence(calls, more)
    elif several:
        calls = {"type": "plus", "content": calls}
    if not markup.section_begin:
        return calls
    return _sequence(literal(markup.section_begin), calls, literal(markup.section_end))


def text_then_perhaps(calls: Format, markup: ToolFormat) -> Format:
    """Free text, in which the only way to begin a call is to write a whole, valid one."""
    return _sequence(_text_without(markup), {"type": "optional", "content": calls})


def after_reasoning(
    answer: Format, reasoning: ReasoningFormat, tools: ToolFormat | None, *, opened: bool
) -> Format:
    """Unconstrained reasoning, then the answer. The reasoning is optional unless `opened`."""
    begin = "" if opened else reasoning.begin
    free = {"type": "tag", "begin": begin, "content": _text_without(tools), "end": reasoning.end}
    # Only what the gateway strips may stand before the answer, or it would not fit its format.
    gap = [regex("\\n{0,2}")] if reasoning.on_own_lines else []
    with_reasoning = _sequence(free, *gap, answer)
    return with_reasoning if opened else one_of([with_reasoning, answer])


def plain_text(tools: ToolFormat | None, reasoning: ReasoningFormat | None) -> Format:
    """Any text without a call of these tools, whose first character opens no reasoning."""
    if reasoning is None:
        return _text_without(tools)
    return _sequence(regex(f"[^{re.escape(reasoning.begin[0])}]"), _text_without(tools))


def structural_tag(answer: Format) -> str:
    tag = json.dumps({"type": "structural_tag", "format": answer}, ensure_ascii=False)
    if len(tag) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(
            f"The schemas to enforce are over {MAX_GRAMMAR_BYTES:,} bytes.", code="invalid_schema"
        )
    return tag


def _sequence(*formats: Format) -> Format:
    return {"type": "sequence", "elements": formats}


def _text_without(tools: ToolFormat | None) -> Format:
    markers = [tools.opener, tools.call_begin] if tools else []
    return {"type": "any_text", "excludes": [marker for marker in markers if marker]}
