"""Messages and their content blocks, as turns."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import field_validator

from chiasm.gateway.api import long_text
from chiasm.gateway.api.fields import Fields
from chiasm.gateway.api.openai.messages import Detail, Pages
from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.request import Media
from chiasm.gateway.result import ToolCall
from chiasm.runtime.errors import InvalidRequest

# Claude Code opens its system prompt with this line. It changes with each request and would defeat
# prefix caching, so it is dropped.
BILLING_LINE = "x-anthropic-billing-header:"

BLOCKS = str | list[dict[str, Any]]  # as /openapi.json shows them


def as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Container(Fields):
    content: list["Block"] = []

    _blocks = field_validator("content", mode="before", json_schema_input_type=BLOCKS)(as_blocks)

    def parts(self, param: str) -> list[str | Media]:
        return joined(self.content, f"{param}.content")


class Source(Container):
    type: str
    data: str = ""
    url: str = ""
    file_id: str = ""

    def media(self, kind: Literal["image", "document"], block: "Block", param: str) -> Media:
        media = Media(kind, self.url, block.detail == "low", param, pages=block.pages)
        if self.type == "file" and self.file_id:
            return replace(media, url="", file_id=self.file_id)
        if self.type == "base64":
            return replace(media, url=long_text.joined(["data:;base64,", self.data]))
        if self.type != "url":
            raise InvalidRequest(
                f"{param}.source: Send a source of the type base64, url, or file with a file_id.",
                f"{param}.source",
                "unsupported_parameter",
            )
        return media


class Block(Container):
    """A content block of any type. `pages` and `detail` are Chiasm's extensions."""

    type: str
    text: str | None = None
    thinking: str = ""
    source: Source | str | None = None
    title: str = ""
    context: str = ""
    citations: Any = None
    pages: Pages = ""
    detail: Detail | None = None
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool = False

    def read(self, param: str) -> list[str | Media]:
        source = self.source
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            message = f"{param}.citations: No model here gives citations. Leave it out."
            raise InvalidRequest(message, f"{param}.citations", "unsupported_parameter")
        heading: list[str | Media] = [f"{text}\n" for text in (self.title, self.context) if text]
        match self.type, source:
            case "text", _ if self.text is not None:
                return [self.text]
            case "image", Source():
                return [source.media("image", self, param)]
            case "document", Source(type="text"):
                return [*heading, source.data]
            case "document", Source(type="content"):
                return [*heading, *source.parts(f"{param}.source")]
            case "document", Source():
                return [*heading, source.media("document", self, param)]
            case "search_result", str():
                return [*heading, f"{source}\n", *self.parts(param)]
            case "tool_reference", _:
                return [self.tool_name]
        raise InvalidRequest(
            f"{param}: Send text, or an image or document with its source. The assistant may also "
            "have thinking and tool_use, and the user tool_result.",
            param,
        )


class Message(Container):
    role: Literal["user", "assistant", "system"]
    content: list[Block]

    def turns(self, param: str) -> Iterator[Turn]:
        """The message as turns. A system message here becomes a user turn, which every template
        allows in mid-conversation."""
        own = ("thinking", "redacted_thinking", "tool_use")
        apart = own if self.role == "assistant" else ("tool_result",)
        parts = joined(self.content, f"{param}.content", apart)
        if self.role == "assistant":
            uses = [block for block in self.content if block.type == "tool_use"]
            calls = [
                ToolCall(index, json.dumps(use.input, ensure_ascii=False), use.id, use.name)
                for index, use in enumerate(uses)
            ]
            reasoning = "".join(block.thinking for block in self.content)
            yield Turn("assistant", parts, reasoning=reasoning, tool_calls=calls)
            return
        for index, block in enumerate(self.content):
            if block.type == "tool_result":
                result = block.parts(f"{param}.content[{index}]")
                if block.is_error:
                    result.insert(0, "Error: ")
                yield Turn("tool", result, tool_call_id=block.tool_use_id)
        if parts or not self.content:
            yield Turn("user", parts)


def joined(blocks: list[Block], param: str, apart: tuple[str, ...] = ()) -> list[str | Media]:
    """The blocks' parts, skipping the types in `apart`. A blank line separates text blocks."""
    parts: list[str | Media] = []
    for index, block in enumerate(blocks):
        if block.type in apart:
            continue
        more = block.read(f"{param}[{index}]")
        before, after = parts[-1] if parts else None, more[0] if more else None
        if isinstance(before, str) and isinstance(after, str) and not before.endswith("\n"):
            parts.append("\n\n")
        parts += more
    return parts


def system_turns(blocks: list[Block]) -> list[Turn]:
    kept = [block for block in blocks if not (block.text or "").startswith(BILLING_LINE)]
    parts = joined(kept, "system")
    return [Turn("system", parts)] if any(parts) else []
