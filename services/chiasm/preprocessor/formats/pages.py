"""A file's pages, as one item of a prompt. Each page is an image."""

import re
from collections.abc import Iterator, Sequence

from PIL.Image import Image

from chiasm.models.media import MediaPlan, Pixels
from chiasm.runtime.errors import InvalidRequest
from chiasm.wire.types import Layout

RANGE = re.compile(r"\s*([0-9]{1,9})\s*(-\s*([0-9]{0,9})\s*)?")


def chosen_pages(ranges: str, num_pages: int, max_pages: int) -> list[int]:
    """The indices, from 0, of the pages in ranges such as "1-3,7,10-", in the order given. As in a
    print dialogue, a range may end past the last page."""
    pages: list[int] = []
    for text in ranges.split(",") if ranges else ["1-"]:
        if not (match := RANGE.fullmatch(text)):
            raise _invalid('Write pages as in "1-3,7,10-".')
        first = int(match[1])
        last = int(match[3] or max(first, num_pages)) if match[2] else first
        if not 1 <= first <= last:
            raise _invalid(f"Pages count upwards from 1, so {text.strip()} is not a range.")
        if first > num_pages:
            raise _invalid(f"There is no page {first}; the file has {num_pages}.")
        pages += range(first - 1, min(last, num_pages))
        if len(pages) > max_pages:
            raise InvalidRequest(
                f"The file has {num_pages:,} pages, and the limit is {max_pages:,} at a time. "
                f'Choose some, as with "pages": "1-{max_pages}".',
                code="too_many_pages",
            )
    return pages


def joined(plans: Sequence[MediaPlan], pages: Sequence[int], page_break: str) -> MediaPlan:
    """Joins the pages' plans into one, whose prompt is that of the pages as separate images. The
    break before each may show its number."""
    texts = list(plans[0].layout.texts)
    for plan, page in zip(plans[1:], pages[1:], strict=True):
        texts[-1] += page_break.replace("{page}", str(page + 1)) + plan.layout.texts[0]
        texts += plan.layout.texts[1:]
    units = tuple(unit for plan in plans for unit in plan.layout.units)

    def cut(pages: Iterator[Image]) -> Iterator[Pixels]:
        for plan in plans:
            yield from plan.cut(pages)

    return MediaPlan(Layout(tuple(texts), units, tuple(len(p.layout.units) for p in plans)), cut)


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, code="invalid_pages")
