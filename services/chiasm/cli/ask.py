"""`chiasm ask`: one question about one picture. The chart's `helm test` runs it."""

import base64
import json
import re
from io import BytesIO
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from PIL import Image, ImageDraw

from chiasm.errors import StartupError

TIMEOUT_S = 600


def ask(
    question: str, image: str | None, detail: str, url: str, api_key: str, expect: str, limit: int
) -> None:
    picture = {"type": "image_url", "image_url": {"url": _image_url(image), "detail": detail}}
    message = {"role": "user", "content": [picture, {"type": "text", "text": question}]}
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


def _image_url(image: str | None) -> str:
    if image and re.match("data:|https?://", image):
        return image
    try:
        file = Path(image).read_bytes() if image else _red_circle()
    except OSError as error:
        raise StartupError(f"cannot read {image}: {error.strerror}") from None
    return f"data:application/octet-stream;base64,{base64.b64encode(file).decode()}"


def _red_circle() -> bytes:
    image, file = Image.new("RGB", (256, 256), "white"), BytesIO()
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill="red")
    image.save(file, "PNG")
    return file.getvalue()
