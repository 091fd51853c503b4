"""The checkpoint's chat template, run in Jinja's sandbox, with its control tokens marked."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chiasm.gateway.prompt.tokenizer import MarkingTokenizer
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import ChatFormat
from chiasm.runtime.errors import InvalidRequest, StartupError

# A conversation that is rendered at start-up, to check the template.
PROBE = [
    {"role": "system", "content": [{"type": "text", "text": "a"}]},
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "b"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "c"}]},
    {"role": "user", "content": [{"type": "text", "text": "d"}]},
]


def read_template(checkpoint: Checkpoint, given: str | None = None) -> str:
    """The template's source. `given` is --chat-template: a template, or the name of its file."""
    if given is None:
        if (source := checkpoint.chat_template()) is None:
            raise StartupError(f"{checkpoint.name} has no chat template; give --chat-template")
        return source
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template: cannot read {given}: {error}") from None


class _GenerationTag(Extension):
    """{% generation %} marks what a fine-tune is trained on. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(
        self,
        source: str,
        chat: ChatFormat,
        tokenizer: MarkingTokenizer,
        special_tokens: Mapping[str, str],
    ) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = {name: tokenizer.mark(text) for name, text in special_tokens.items()}
        self.placeholder = tokenizer.mark(chat.placeholder)
        for marker in chat.video_markers:
            source = source.replace(marker, chat.placeholder)
        # Markers that are plain text get a secret name too, until clients' text has been cleared.
        self._text_markers = {marker: secrets.token_hex(16) for marker in chat.text_markers}
        for marker, secret in self._text_markers.items():
            source = source.replace(marker, secret)
        self._template = _compile(tokenizer.mark(source))
        try:
            probe = self.render(PROBE, {})
        except InvalidRequest as error:
            raise StartupError(str(error)) from None
        # A template that builds a control token from pieces would turn it into plain text.
        if tokenizer.mark(probe) != probe:
            raise StartupError("the chat template assembles control tokens, which is not supported")
        if probe.count(self.placeholder) != 1:
            raise StartupError(f"the chat template does not write {chat.placeholder} for an image")
        self.page_break = self._between_images()
        self.around_image = self._around_image()
        self.needs_a_user = self._refuses(PROBE[:1])

    def _refuses(self, messages: Sequence[Mapping[str, Any]]) -> bool:
        try:
            self.render(messages, {})
        except InvalidRequest:
            return True
        return False

    def _between_images(self) -> str:
        """The text that the template writes between two images. It goes between a file's pages too,
        so that they read as if each had been sent as an image."""
        pair = [{"role": "user", "content": [{"type": "image"}] * 2}]
        try:
            _, between, _ = self.render(pair, {}).split(self.placeholder)
        except (InvalidRequest, ValueError):  # the template takes one image per message
            return ""
        return self._tokenizer.unmark(between)

    def _around_image(self) -> tuple[str, str]:
        """What the template writes before and after an image, and not around text."""

        def around(part: dict[str, str]) -> tuple[str, str, str]:
            return self.render([{"role": "user", "content": [part]}], {}).partition(
                self.placeholder
            )

        before, _, after = around({"type": "image"})
        start, _, end = around({"type": "text", "text": self.placeholder})
        return (
            before.removeprefix(start) if before.startswith(start) else "",
            after.removesuffix(end) if after.endswith(end) else "",
        )

    def without_markers(self, text: str) -> str:
        """Breaks up the markers of turns that a client has typed, where they are plain text."""
        for marker in self._text_markers:
            text = text.replace(marker, f"{marker[0]} {marker[1:-1]} {marker[-1]}")
        return text

    @property
    def reserved_names(self) -> set[str]:
        return {"messages", "tools", "add_generation_prompt", *self._special_tokens}

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, **self._special_tokens}
        try:
            text = self._template.render({**defaults, **variables, "messages": messages})
        except (TemplateError, TypeError, ValueError) as error:
            reason = self._tokenizer.unmark(str(error))[:200]
            raise InvalidRequest(f"The chat template failed: {reason}", "messages") from None
        text = self.without_markers(text)
        for marker, secret in self._text_markers.items():
            text = text.replace(secret, marker)
        return text


def _compile(source: str) -> Template:
    """Compiles a template with the options and helpers that transformers provides."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    try:
        return environment.from_string(source)
    except TemplateError as error:
        raise StartupError(f"the chat template does not compile: {error}") from None
