"""Puts text files into a prompt. Only a preprocessor opens files, so the template has taken each
for an image."""

from collections.abc import Sequence
from dataclasses import replace

from chiasm.gateway.request import Prompt
from chiasm.models.prompt.template import ChatTemplate
from chiasm.wire.types import Layout


def with_text_files(
    prompt: Prompt, layouts: Sequence[Layout], template: ChatTemplate
) -> tuple[Prompt, Sequence[Layout]]:
    """The prompt with each file's text in its place, and the layouts of the other media."""
    if not any(layout.file_text for layout in layouts):
        return prompt, layouts
    assert isinstance(prompt.content, str)
    opening, closing = template.around_image
    first, *rest = prompt.content.split(template.placeholder)
    pieces = [first]
    for layout, after in zip(layouts, rest, strict=True):
        if layout.file_text:
            pieces[-1] = pieces[-1].removesuffix(opening)
            pieces += [template.without_markers(layout.file_text), after.removeprefix(closing)]
        else:
            pieces += [template.placeholder, after]
    media = [item for item, it in zip(prompt.media, layouts, strict=True) if not it.file_text]
    others = [layout for layout in layouts if not layout.file_text]
    return replace(prompt, content="".join(pieces), media=media), others
