"""Turns local files into data URLs on the client, since the server reads no paths."""

import base64
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from chiasm.errors import StartupError

URL = re.compile(r"\s*(data:|https?://)", re.IGNORECASE)
# The keys under which any API's request nests content parts, and those that hold a part's media.
NESTED = ("messages", "input", "content", "output", "file")
MEDIA = ("image_url", "video_url", "file_url")


def as_url(place: str, folder: Path = Path()) -> str:
    """A URL as it is, or the file at a path (relative to `folder`) as a data URL."""
    if URL.match(place):
        return place
    name = url2pathname(urlsplit(place).path) if place.startswith("file:") else place
    try:
        return data_url((folder / Path(name).expanduser()).read_bytes())
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise StartupError(f"cannot read {place[:200]}: {reason}") from None


def data_url(file: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def embed_files(node: Any, folder: Path) -> None:
    """Replaces each path in a request's content parts with the file."""
    for part in node if isinstance(node, list) else [node]:
        if not isinstance(part, dict) or part.get("type") == "tool_use":
            continue
        for name in part.keys() & {*MEDIA, "source"}:
            if isinstance(media := part[name], str) and name in MEDIA:
                part[name] = as_url(media, folder)
            elif isinstance(media, dict) and isinstance(media.get("url"), str):
                media["url"] = as_url(media["url"], folder)
        for name in part.keys() & NESTED:
            embed_files(part[name], folder)
