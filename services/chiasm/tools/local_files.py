"""Turns local files into data URLs on the client, since the server reads no paths."""

import base64
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from chiasm.runtime.errors import StartupError

URL = re.compile(r"\s*(data:|https?://)", re.IGNORECASE)
# The keys under which any API's request nests content parts, and those that hold a part's media.
NESTED = ("messages", "input", "content", "output", "file", "query", "queries", "documents")
MEDIA = ("image_url", "video_url", "audio_url", "file_url", "image")


def as_url(place: str) -> str:
    """A URL as it is, or the file at a path as a data URL."""
    return place if URL.match(place) else data_url(_read(place, _path(place)))


class Folders:
    """Where a batch's lines may find files. The first folder is the base of relative paths."""

    def __init__(self, *folders: Path) -> None:
        self._folders = [folder.resolve() for folder in folders]

    def read(self, place: str) -> bytes:
        try:
            path = (self._folders[0] / _path(place)).resolve()
        except (OSError, ValueError, RuntimeError) as error:
            raise StartupError(f"cannot read {place[:200]}: {error}") from None
        if not any(map(path.is_relative_to, self._folders)):
            raise StartupError(
                f"{place[:200]} is outside the input's folder; allow its own with "
                "--allowed-local-media-path"
            )
        return _read(place, path)


def _path(place: str) -> Path:
    name = url2pathname(urlsplit(place).path) if place.startswith("file:") else place
    return Path(os.path.expanduser(name))


def _read(place: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise StartupError(f"cannot read {place[:200]}: {reason}") from None


def data_url(file: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def embed_files(node: Any, read: Callable[[str], bytes]) -> None:
    """Replaces each path in a request's content parts with the file."""

    def embedded(place: str) -> str:
        return place if URL.match(place) else data_url(read(place))

    for part in node if isinstance(node, list) else [node]:
        if isinstance(part, list):  # one of several conversations to embed
            embed_files(part, read)
        if not isinstance(part, dict) or part.get("type") == "tool_use":
            continue
        for name in part.keys() & {*MEDIA, "source"}:
            if isinstance(media := part[name], str) and name in MEDIA:
                part[name] = embedded(media)
            elif isinstance(media, dict) and isinstance(media.get("url"), str):
                media["url"] = embedded(media["url"])
        for name in part.keys() & NESTED:
            embed_files(part[name], read)
