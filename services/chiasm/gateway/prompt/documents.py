"""Puts documents' names, page numbers and text into a prompt. Only a preprocessor opens files, so
the template has taken each for an image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from chiasm.gateway.request import Media, Prompt
from chiasm.models.prompt.template import ChatTemplate
from chiasm.wire.types import Layout

MAX_NAME_CHARS = 200
PAGE_LABEL = "Page {page}:\n"


def with_page_numbers(prompt: Prompt, template: ChatTemplate) -> Prompt:
    """Has each page after a document's first labelled, between one image's end and the next."""
    closing = template.closing_of_image
    rest = template.page_break.removeprefix(closing).lstrip("\n")
    is_known = template.page_break.startswith(closing)  # or it takes one image in a message
    return replace(prompt, numbered_page_break=f"{closing * is_known}\n{PAGE_LABEL}{rest}")


def with_documents(
    prompt: Prompt, layouts: Sequence[Layout], template: ChatTemplate, names: Mapping[str, str]
) -> tuple[Prompt, Sequence[Layout]]:
    """The prompt with labels and each text file's text in place, and the other media's layouts.
    `names` are those of stored files, by id."""
    if not any(item.kind == "document" for item in prompt.media):
        return prompt, layouts
    assert isinstance(prompt.content, str)
    opening, closing = template.around_image
    first, *rest = prompt.content.split(template.placeholder)
    pieces = [first]
    for item, layout, after in zip(prompt.media, layouts, rest, strict=True):
        label = ""
        if item.kind == "document" and prompt.numbered_page_break:
            label = template.without_markers(_label(item, layout, names))
        before = pieces[-1].removesuffix(opening)
        own_opening, pieces[-1] = pieces[-1][len(before) :], before
        if layout.file_text:
            text = template.without_markers(layout.file_text)
            pieces += [label.removesuffix("\n"), text, after.removeprefix(closing)]
        else:
            pieces += [label, own_opening, template.placeholder, after]
    media = [item for item, it in zip(prompt.media, layouts, strict=True) if not it.file_text]
    others = [layout for layout in layouts if not layout.file_text]
    return replace(prompt, content="".join(pieces), media=media), others


def _label(item: Media, layout: Layout, names: Mapping[str, str]) -> str:
    name = " ".join((item.filename or names.get(item.file_id, ""))[:MAX_NAME_CHARS].split())
    label = f"File: {name}\n" if name else ""
    if layout.file_text:
        return label
    first = re.search("[0-9]+", item.pages)
    return label + PAGE_LABEL.format(page=int(first[0]) if first else 1)
