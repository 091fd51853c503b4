"""`chiasm ask`: one question about pictures, PDFs or clips. The chart's `helm test` runs it."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from PIL import Image, ImageDraw
from typer import Argument, Option

from chiasm.runtime.errors import StartupError
from chiasm.tools.local_files import URL, as_url, data_url
from chiasm.tools.options import DETAIL_HELP, LOCAL_URL, ApiKey, ServedName

TIMEOUT_S = 600
IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif", ".heic")
STILLS = (*IMAGES, ".heif", ".pdf")
CLIPS = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".ts", ".mts", ".mpg", ".flv", ".wmv")
SOUNDS = (".wav", ".mp3", ".flac", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".weba")


def ask(
    question: Annotated[str, Argument(help="Question to ask.")] = "What is in this picture?",
    files: Annotated[
        list[str] | None,
        Argument(help="Pictures, PDFs, videos, sounds, folders or URLs to ask about."),
    ] = None,
    image: Annotated[
        list[str] | None,
        Option(
            help="One more of FILES. With none, a model that sees gets CHIASM_IMAGE or a drawing."
        ),
    ] = None,
    detail: Annotated[str, Option(envvar="CHIASM_DETAIL", help=DETAIL_HELP)] = "auto",
    url: Annotated[str, Option(envvar="CHIASM_URL", help="URL of the gateway.")] = LOCAL_URL,
    api_key: ApiKey = "",
    served_model_name: ServedName = "",
    expect: Annotated[
        str, Option(envvar="CHIASM_EXPECT", help="Fail unless the answer matches this regex.")
    ] = "",
    max_tokens: Annotated[
        int | None,
        Option(
            envvar="CHIASM_MAX_TOKENS",
            help="Most tokens in the answer. By default, as many as the gateway allows.",
        ),
    ] = None,
) -> None:
    """Ask a running gateway about pictures, PDFs or clips. An embedder or a reranker sorts them."""
    api, given = f"{url.rstrip('/').removesuffix('/v1')}/v1", [*(image or ()), *(files or ())]
    cards = _call(f"{api}/models", api_key)["data"]
    card: dict[str, Any] = next((c for c in cards if served_model_name in ("", c["id"])), {})
    if not given and "image" in (card.get("input_modalities") or ()):
        given = [os.environ.get("CHIASM_IMAGE") or data_url(_red_circle(), "image/png")]
    locations = list(_expand_folders(given))
    parts = [_part(location, detail) for location in locations]
    body: dict[str, Any] = {"model": served_model_name} if served_model_name else {}
    if card.get("task") in (None, "generate"):
        message = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
        body |= {"messages": [message], "temperature": 0, "max_tokens": max_tokens}
        reply = _call(f"{api}/chat/completions", api_key, body | {"reasoning_effort": "none"})
        answer = reply["choices"][0]["message"]["content"] or ""
        if reply["choices"][0]["finish_reason"] == "length":
            tokens = reply["usage"]["completion_tokens"]
            print(f"The answer was cut off after {tokens} tokens.", file=sys.stderr)
    else:
        body |= {"query": question, "documents": [*parts] if parts else [{"text": question}]}
        names = [location[:100] for location in locations or [question]]
        results = _call(f"{api}/rerank", api_key, body)["results"]
        answer = "\n".join(f"{r['relevance_score']:.4f} {names[r['index']]}" for r in results)
    print(answer.strip())
    if not answer.strip() or not re.search(expect, answer, re.IGNORECASE):
        raise StartupError(f"the answer does not hold {expect or 'any text'}")


def _call(route: str, api_key: str, body: object = None) -> Any:
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    request = Request(route, json.dumps(body).encode() if body else None, headers)
    try:
        with urlopen(request, timeout=TIMEOUT_S) as reply:
            return json.load(reply)
    except HTTPError as error:
        raise StartupError(f"{route} answered {error.code}: {error.read(500).decode()}") from None
    except (URLError, OSError, ValueError) as error:
        raise StartupError(f"cannot ask {route}: {error}") from None


def _expand_folders(given: Sequence[str]) -> Iterator[str]:
    """The given paths and URLs, with each folder replaced by its media files in natural order:
    "page 2" before "page 10"."""

    def order(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name.lower())

    for location in given:
        if URL.match(location) or not os.path.isdir(location):
            yield location
            continue
        files = [p for p in Path(location).iterdir() if p.is_file() and not p.name.startswith(".")]
        media = [path for path in files if path.suffix.lower() in (*STILLS, *CLIPS, *SOUNDS)]
        if not media:
            raise StartupError(f"{location} holds no picture, PDF, clip or sound")
        if others := sorted(path.name for path in {*files} - {*media}):
            print(f"Left out of {location}: {', '.join(others)}", file=sys.stderr)
        yield from map(str, sorted(media, key=order))


def _part(location: str, detail: str) -> dict[str, object]:
    name = urlsplit(location).path if URL.match(location) else location
    if name.lower().endswith(CLIPS) or location.startswith("data:video"):
        return {"type": "video_url", "video_url": {"url": as_url(location), "detail": detail}}
    if name.lower().endswith(SOUNDS) or location.startswith("data:audio"):
        return {"type": "audio_url", "audio_url": {"url": as_url(location)}}
    if name.lower().endswith(IMAGES) or location.startswith("data:image"):
        return {"type": "image_url", "image_url": {"url": as_url(location), "detail": detail}}
    shown = "" if location.startswith("data:") else Path(name).name
    return {
        "type": "file",
        "file": {"file_url": as_url(location), "filename": shown, "detail": detail},
    }


def _red_circle() -> bytes:
    image, file = Image.new("RGB", (256, 256), "white"), BytesIO()
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    image.save(file, "PNG")
    return file.getvalue()
