"""Chat messages, as turns."""

from typing import Any, Literal

from pydantic import field_validator

from chiasm.errors import InvalidRequest
from chiasm.gateway.api.fields import Fields
from chiasm.gateway.job import Media
from chiasm.gateway.prompt.conversation import Turn


class MediaUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(Fields):
    type: str
    text: str | None = None
    image_url: MediaUrl | None = None
    video_url: MediaUrl | None = None

    @field_validator("image_url", "video_url", mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    def read(self, param: str) -> str | Media:
        if self.type == "text" and self.text is not None:
            return self.text
        if self.type == "image_url" and self.image_url:
            return Media("image", self.image_url.url, self.image_url.detail == "low", param)
        if self.type == "video_url" and self.video_url:
            return Media("video", self.video_url.url, self.video_url.detail == "low", param)
        raise InvalidRequest(f"{param}: A part must hold text, an image_url or a video_url.", param)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = []

    @field_validator("content", mode="before")
    @classmethod
    def _plain_text(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def turn(self, param: str) -> Turn:
        parts = [part.read(f"{param}.content[{i}]") for i, part in enumerate(self.content)]
        return Turn("system" if self.role == "developer" else self.role, parts)
