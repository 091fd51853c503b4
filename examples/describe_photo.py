"""Asks about a local photo: python examples/describe_photo.py cat.jpg "What animal is this?" """

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("CHIASM_URL", "http://127.0.0.1:8000") + "/v1",
    api_key=os.environ.get("CHIASM_API_KEY", "none"),
)


def picture(path: str) -> dict:
    # Chiasm goes by the bytes, so the media type need not be right.
    url = f"data:image/jpeg;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"
    # "low" answers in seconds on a CPU. Leave it out for small print.
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


if __name__ == "__main__":
    path, question = sys.argv[1:]
    reply = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": [picture(path), {"type": "text", "text": question}]}],
        temperature=0,
        max_tokens=100,
    )
    print(reply.choices[0].message.content.strip())
