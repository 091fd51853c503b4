"""A response's items in the form in which they are stored: with ids, and with files for media."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from chiasm.runtime.data_urls import from_base64
from chiasm.runtime.errors import InvalidRequest

Item: TypeAlias = dict[str, Any]
# Takes a file's bytes or its id, and gives the id under which the response holds it.
Hold: TypeAlias = Callable[[bytes | str], str]

ID_PREFIXES = {
    **{"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"},
    **{"custom_tool_call": "ctc", "custom_tool_call_output": "ctco"},
}
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")
URL_FIELDS = ("image_url", "video_url", "audio_url")
# A list of frames is no single file, and so stays in its item.
BASE64_HEADER = re.compile(r"\s{0,64}data:(?!video/jpeg)[^,]{0,1024}base64\s*,", re.IGNORECASE)


def item_id(kind: str, response_id: str, number: int, *, is_input: bool) -> str:
    """It holds its response's id, so that no table of items is needed."""
    return f"{ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{is_input:d}{number:x}"


def response_of(item: str) -> str:
    found = ITEM_ID.fullmatch(item)
    return f"resp_{found[1]}" if found else ""


def reference_in(item: object) -> str | None:
    """The id that the item refers to, if it is a reference. One may come with no type."""
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        return str(item.get("id"))
    return None


def as_stored(item: Item, response_id: str, number: int, hold: Hold) -> Item:
    """Takes an input item that has been found valid."""
    kind = item.get("type") or "message"
    stored = item | {"type": kind, "id": item_id(kind, response_id, number, is_input=True)}
    if kind == "message" and isinstance(text := item.get("content"), str):
        part: Item = {"type": "input_text", "text": text}
        if item["role"] == "assistant":
            part |= {"type": "output_text", "annotations": []}
        stored["content"] = [part]
    for name in ("content", "output"):
        if isinstance(parts := stored.get(name), list | dict):
            parts = parts if isinstance(parts, list) else [parts]
            stored[name] = [_part(p, hold) if isinstance(p, dict) else p for p in parts]
    return {"status": "completed"} | stored


def _part(part: Item, hold: Hold) -> Item:
    """The responses API has a URL in the part itself, and the chat API in an object within it."""
    is_flat = str(part.get("type")).startswith("input_")
    part = _with_file(part, hold, "file_data", "file_url", *URL_FIELDS * is_flat)
    for name in (*URL_FIELDS, "input_audio", "file"):
        inner = {"url": part[name]} if isinstance(part.get(name), str) else part.get(name)
        if isinstance(inner, dict):
            held = _with_file(inner, hold, "url", "data", "file_data", "file_url")
            part = part if held is inner else part | {name: held}
    return part


def _with_file(fields: Item, hold: Hold, *names: str) -> Item:
    if isinstance(file_id := fields.get("file_id"), str) and file_id:
        return fields | {"file_id": hold(file_id)}
    for name in names:
        text = fields.get(name)
        if isinstance(text, str) and (content := _content(text, may_be_bare=name.endswith("data"))):
            return {k: v for k, v in fields.items() if k != name} | {"file_id": hold(content)}
    return fields


def _content(text: str, *, may_be_bare: bool) -> bytes:
    """Empty for any other URL, and for a bad one, which `truncation` may have dropped unread."""
    header = BASE64_HEADER.match(text)
    if header or (may_be_bare and ":" not in text[:80]):
        with suppress(InvalidRequest, UnicodeError):
            return from_base64(memoryview(text.encode())[header.end() if header else 0 :])
    return b""
