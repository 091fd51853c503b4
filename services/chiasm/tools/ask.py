"""`chiasm ask`: one question about pictures, PDFs or clips. The chart's `helm test` runs it."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from PIL import Image, ImageDraw

from chiasm.runtime.errors import StartupError
from chiasm.tools.local_files import URL, as_url, data_url

TIMEOUT_S = 600
IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif", ".heic")
STILLS = (*IMAGES, ".heif", ".pdf")
CLIPS = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".ts", ".mts", ".mpg", ".flv", ".wmv")


def ask(
    question: str,
    image: str | Sequence[str] | None,
    detail: str,
    url: str,
    api_key: str,
    expect: str,
    limit: int,
) -> None:
    locations = _expand_folders(image or data_url(_red_circle(), "image/png"))
    parts = [_part(location, detail) for location in locations]
    message = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    body = {
        "messages": [message],
        "temperature": 0,
        "max_tokens": limit,
        "reasoning_effort": "none",
    }
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key.split(',')[0].strip()}"
    route = f"{url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
    try:
        with urlopen(
            Request(route, json.dumps(body).encode(), headers), timeout=TIMEOUT_S
        ) as reply:
            answer = json.load(reply)["choices"][0]["message"]["content"] or ""
    except HTTPError as error:
        raise StartupError(f"{route} answered {error.code}: {error.read(500).decode()}") from None
    except (URLError, OSError, ValueError) as error:
        raise StartupError(f"cannot ask {route}: {error}") from None
    print(answer.strip())
    if not answer.strip() or not re.search(expect, answer, re.IGNORECASE):
        raise StartupError(f"the answer does not hold {expect or 'any text'}")


def _expand_folders(given: str | Sequence[str]) -> Iterator[str]:
    """The given paths and URLs, with each folder replaced by its media files in natural order:
    "page 2" before "page 10"."""

    def order(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name.lower())

    for location in [given] if isinstance(given, str) else given:
        if URL.match(location) or not os.path.isdir(location):
            yield location
            continue
        files = [p for p in Path(location).iterdir() if p.is_file() and not p.name.startswith(".")]
        media = [path for path in files if path.suffix.lower() in (*STILLS, *CLIPS)]
        if not media:
            raise StartupError(f"{location} holds no picture, PDF or clip")
        if others := sorted(path.name for path in {*files} - {*media}):
            print(f"Left out of {location}: {', '.join(others)}", file=sys.stderr)
        yield from map(str, sorted(media, key=order))


def _part(location: str, detail: str) -> dict[str, object]:
    name = urlsplit(location).path if URL.match(location) else location
    if name.lower().endswith(CLIPS) or location.startswith("data:video"):
        return {"type": "video_url", "video_url": {"url": as_url(location), "detail": detail}}
    if name.lower().endswith(IMAGES) or location.startswith("data:image"):
        return {"type": "image_url", "image_url": {"url": as_url(location), "detail": detail}}
    return {"type": "file", "file": {"file_url": as_url(location), "detail": detail}}


def _red_circle() -> bytes:
    image, file = Image.new("RGB", (256, 256), "white"), BytesIO()
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    image.save(file, "PNG")
    return file.getvalue()
