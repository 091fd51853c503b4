"""The checkpoint's chat template, run in Jinja's sandbox, with its control tokens marked."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from chiasm.models.checkpoint.files import PROFILE, Checkpoint
from chiasm.models.family import ChatFormat
from chiasm.models.prompt.content import ContentForm, Message, text_turn, user_turn
from chiasm.models.prompt.jinja import compile_template
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.runtime.errors import InvalidRequest, StartupError

# A conversation that is rendered at start-up, to check the template.
PROBE = [
    text_turn("system", "a"),
    user_turn({"type": "image"}, "b"),
    text_turn("assistant", "c"),
    text_turn("user", "d"),
]
ROLES = ("system", "user", "assistant", "tool")
NO_TEMPLATE = (
    "{{ raise_exception('this model has none. Use /v1/completions, or start the server with "
    "--chat-template.') }}"
)


def read_template(checkpoint: Checkpoint, given: str | None = None) -> str:
    """The template's source. `given` is --chat-template: a template, or the name of its file."""
    if given is None:
        if source := checkpoint.chat_template():
            return source
        if checkpoint.has(PROFILE):
            return NO_TEMPLATE
        raise StartupError(f"{checkpoint.name} has no chat template; give --chat-template")
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template: cannot read {given}: {error}") from None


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
        self._text_markers = {
            m: secrets.token_hex(16) for m in chat.text_markers if tokenizer.mark(m) == m
        }
        for marker, secret in self._text_markers.items():
            source = source.replace(marker, secret)
        # What the template writes for each kind of media, in a form that no client can type.
        written = {
            kind: tokenizer.mark(text) for kind, text in (chat.markers or {}).items() if text
        }
        for marker in sorted(set(written.values()), key=len, reverse=True):
            if tokenizer.unmark(marker) == marker:
                source = source.replace(marker, secret := secrets.token_hex(16))
                written = {kind: secret if it == marker else it for kind, it in written.items()}
        self._assembled: dict[str, str] = {}
        self._form: ContentForm | None = None
        self._template = compile_template(source := tokenizer.mark(source))

        if chat.markers is None:
            self._check_tuned(chat)
        else:
            hoisted = chat.markers.keys() - written.keys()
            self._form = ContentForm(self._run, self.placeholder, written, hoisted)
        self._mark_assembled_tokens(source)
        self.page_break = self._between_images()
        self.around_image = self._around_image()
        self.closing_of_image = tokenizer.unmark(self.around_image[1])
        self.needs_a_user = not self._shows("system")
        self.takes_system_turns = chat.markers is None or self._shows("system", "user")
        self.one_system_turn = chat.one_system_turn or not (
            chat.markers is None
            or self._shows("system", "system", "user", "assistant", "system", "user")
        )
        self.needs_alternation = chat.markers is not None and not self._shows("user", "user")

    def _check_tuned(self, chat: ChatFormat) -> None:
        try:
            probe = self.render(PROBE, {})
        except InvalidRequest as error:
            raise StartupError(str(error)) from None
        if probe.count(self.placeholder) != 1:
            raise StartupError(f"the chat template does not write {chat.placeholder} for an image")

    def _shows(self, *roles: str) -> bool:
        """Whether the template takes turns in these roles, and leaves none out."""
        words = [secrets.token_hex(8) for _ in roles]
        text = self._try(list(map(text_turn, roles, words)))
        return all(word in text for word in words)

    def _try(self, messages: Sequence[Message]) -> str:
        try:
            return self.render(messages, {})
        except InvalidRequest:
            return ""

    def _mark_assembled_tokens(self, source: str) -> None:
        """A control token that the template builds, as in '<|' + role + '|>', would be plain text.
        So its first piece gets a secret, by which `render` knows it from one that was typed."""

        def unmarked() -> set[str]:
            turns = [text_turn(role, "a") for role in ROLES]
            probes = (turns, turns[:3], turns[1:3])
            return self._tokenizer.unmarked_tokens(" ".join(map(self._try, probes)))

        if not (tokens := unmarked()):
            return
        secret = secrets.token_hex(16)
        for token in tokens:
            for start in (token.partition(role)[0] for role in ROLES if role in token[1:]):
                piece = rf"(?<!{secret})(?={re.escape(start)}(['\"]|\{{\{{))"
                source = re.sub(piece, secret, source)
        self._assembled = {secret + token: self._tokenizer.mark(token) for token in tokens}
        self._assembled[secret] = ""
        self._template = compile_template(source)
        if left := unmarked():
            raise StartupError(
                f"the chat template assembles control tokens ({min(left)}), which is not supported"
            )

    def _between_images(self) -> str:
        """The text that the template writes between two images. It goes between a file's pages too,
        so that they read as if each had been sent as an image."""
        pieces = self._try([user_turn({"type": "image"}, {"type": "image"})]).split(
            self.placeholder
        )
        between = pieces[1] if len(pieces) == 3 else ""  # or it takes one image per message
        return self._tokenizer.unmark(between)

    def _around_image(self) -> tuple[str, str]:
        """What the template writes before and after an image, and not around text."""

        def around(part: dict[str, str]) -> tuple[str, str, str]:
            return self._try([user_turn(part)]).partition(self.placeholder)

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

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt's marked text, with a placeholder for each item. Contents must be lists."""
        return (self._form.render if self._form else self._run)(messages, variables)

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **self._special_tokens,
        }
        try:
            text = self._template.render({**defaults, **variables, "messages": messages})
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            reason = self._tokenizer.unmark(str(error))[:200]
            raise InvalidRequest(f"The chat template failed: {reason}", "messages") from None
        text = self.without_markers(text)
        for marker, secret in self._text_markers.items():
            text = text.replace(secret, marker)
        for assembled, mark in self._assembled.items():
            text = text.replace(assembled, mark)
        return text
