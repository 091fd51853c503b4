"""Chat messages, as turns."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from chiasm.gateway.api.fields import Fields
from chiasm.gateway.api.long_text import joined
from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.request import Media
from chiasm.gateway.result import ToolCall
from chiasm.runtime.errors import InvalidRequest

Detail = Literal["auto", "low", "high", "original"]
Pages = Annotated[str, Field(max_length=1000, coerce_numbers_to_str=True)]
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
REASONING_TYPES = ("thinking", "reasoning", "reasoning_text")
# What clients put in a part for its own media. One that the model lacks is refused by name.
IMAGE_OPTIONS = ("min_pixels", "max_pixels")
MEDIA_OPTIONS = (
    *IMAGE_OPTIONS,
    *("size", "total_pixels", "resized_width", "resized_height", "max_long_side_pixel"),
    *("do_image_splitting", "split_image", "max_image_size", "max_dynamic_patch"),
    *("fps", "nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"),
    "mm_processor_kwargs",
)


class MediaUrl(Fields):
    url: str = ""
    file_id: str = ""
    detail: Detail | None = None
    pages: Pages = ""


class InputAudio(Fields):
    """Its `format` is ignored, since the bytes tell."""

    data: str = ""
    file_id: str = ""


class File(Fields):
    file_data: str = ""
    file_url: str = ""
    file_id: str = ""
    filename: str = ""
    pages: Pages = ""
    detail: Detail | None = None

    def document(self, param: str) -> Media:
        if sum(map(bool, (self.file_data, self.file_url, self.file_id))) != 1:
            raise InvalidRequest(f"{param}: Give one of file_data, file_url and file_id.", param)
        return Media(
            "document",
            as_url(self.file_data) if self.file_data else self.file_url,
            self.detail == "low",
            param,
            pages=self.pages,
            file_id=self.file_id,
            filename=self.filename,
        )


class Part(File):
    """A content part of the chat or responses API. A client's `uuid` for an image is ignored."""

    type: str = ""
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: MediaUrl | None = None
    video_url: MediaUrl | None = None
    audio_url: MediaUrl | None = None
    input_audio: InputAudio | None = None
    file: File | None = None

    @field_validator(
        "image_url", "video_url", "audio_url", mode="before", json_schema_input_type=str | MediaUrl
    )
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    def read(self, param: str) -> str | Media:
        """A `file_id` may stand in place of a URL or of data, in the part or in its object."""
        inner = self.image_url or self.video_url or self.audio_url or self.input_audio
        kind = self.type.removeprefix("input_").removesuffix("_url")
        if self.file_id and not inner and kind in ("image", "video", "audio"):
            inner = MediaUrl()
            setattr(self, f"{kind}_url", inner)
        part = self._read(param)
        if not inner or isinstance(part, str) or part.kind == "document":
            return part
        file_id = inner.file_id or self.file_id
        if bool(file_id) == bool(inner.url if isinstance(inner, MediaUrl) else inner.data):
            raise InvalidRequest(f"{param}: Give either a URL or data, or a file_id.", param)
        return replace(part, url="", file_id=file_id) if file_id else part

    def _read(self, param: str) -> str | Media:
        if self.image_url and self.type in ("image_url", "input_image", "image", ""):
            low = (self.image_url.detail or self.detail) == "low"
            pages = self.image_url.pages or self.pages
            options = _options(self, self.image_url)
            return Media("image", self.image_url.url, low, param, pages=pages, options=options)
        if self.video_url and self.type in ("video_url", "input_video", "video", ""):
            low = (self.video_url.detail or self.detail) == "low"
            options = _options(self, self.video_url)
            if name := next((name for name in IMAGE_OPTIONS if name in options), None):
                raise InvalidRequest(
                    f"{param}: {name} sizes only images. Give a video size.", param
                )
            return Media("video", self.video_url.url, low, param, options=options)
        if self.audio_url and self.type in ("audio_url", "input_audio", "audio", ""):
            return Media("audio", self.audio_url.url, False, param)
        if self.input_audio and self.type in ("input_audio", "audio", ""):
            return Media("audio", as_url(self.input_audio.data), False, param)
        if self.type in ("file", "input_file"):
            beside = self.model_dump(include={"pages", "detail"}, exclude_unset=True)
            document = (self.file or self).model_copy(update=beside).document(param)
            return replace(document, options=_options(self, self.file or self))
        text = self.refusal if self.type == "refusal" else self.text
        if text is not None and self.type in (*TEXT_TYPES, ""):
            return text
        raise InvalidRequest(
            f"{param}: A part must hold text, an image_url, a video_url, an audio_url, input_audio "
            "or a file. Ready-made embeddings are not supported.",
            param,
        )


def as_url(data: str) -> str:
    """A URL as it is, and bare base64 as a data URL."""
    return data if ":" in data[:80] else joined(["data:;base64,", data])


def _options(part: Fields, inner: Fields) -> dict[str, Any]:
    given = (part.model_extra or {}) | (inner.model_extra or {})
    return {name: given[name] for name in MEDIA_OPTIONS if name in given}


def as_parts(content: Any) -> Any:
    """Takes a string, or one part, where a list of parts belongs."""
    parts = content if isinstance(content, list) else [content]
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def read_parts(parts: list[Part], param: str) -> list[str | Media]:
    return [
        part.read(f"{param}[{index}]")
        for index, part in enumerate(parts)
        if part.type not in REASONING_TYPES
    ]


class CalledFunction(Fields):
    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value or "{}"


class PastCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = []
    name: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""
    tool_calls: list[PastCall] = []
    tool_call_id: str = ""

    _parts = field_validator(
        "content", mode="before", json_schema_input_type=str | list[Part] | None
    )(as_parts)

    def turn(self, param: str) -> Turn:
        extra = self.model_extra or {}
        # Other APIs carry content in these fields. Ignoring them would silently drop it.
        for name in ("function_call", "audio", "images"):
            if extra.get(name):
                raise InvalidRequest(
                    f"{param}.{name} is not supported. Send content parts and tool_calls.",
                    f"{param}.{name}",
                )
        if self.role == "user" and "content" not in self.model_fields_set:
            raise InvalidRequest(f"{param}.content: Field required.", f"{param}.content")
        if self.tool_calls and self.role != "assistant":
            raise InvalidRequest(f"{param}: Only the assistant calls tools.", f"{param}.tool_calls")
        reasoning_parts = (
            p.thinking or p.text or "" for p in self.content if p.type in REASONING_TYPES
        )
        return Turn(
            role="system" if self.role == "developer" else self.role,
            parts=read_parts(self.content, f"{param}.content") or [self.refusal],
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning or "".join(reasoning_parts),
            tool_calls=[
                ToolCall(index, call.function.arguments, call.id, call.function.name)
                for index, call in enumerate(self.tool_calls)
            ],
            tool_call_id=self.tool_call_id,
        )
