"""Annotations that come with no picture of themselves. Viewers draw them, and PDFium does not."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from PIL import ImageDraw, ImageFont
from PIL.Image import Image
from pypdfium2 import raw

from chiasm.models.media import Size
from chiasm.preprocessor.formats.pdfium_setup import FONT

OMITTED = (
    raw.FPDF_ANNOT_FREETEXT,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_LINE,
    raw.FPDF_ANNOT_POLYGON,
    raw.FPDF_ANNOT_POLYLINE,
    raw.FPDF_ANNOT_CARET,
)
UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
TEXT_POINTS, STAMP_POINTS = 12, 32  # the largest type; it shrinks until the words fit
LEAST_TEXT_PIXELS = 8
MAX_CHARS = 4000

Point = tuple[int, int]


@contextmanager
def set_aside(page: Any, size: Size) -> Iterator[Callable[[Image], None]]:
    """Hides them from PDFium, which would draw some in part. Yields a function that draws them."""
    found = []
    with ExitStack() as cleanup:
        for index in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, index)
            cleanup.callback(raw.FPDFPage_CloseAnnot, annotation)
            flags = raw.FPDFAnnot_GetFlags(annotation)
            is_bare = not raw.FPDFAnnot_HasKey(annotation, b"AP")
            if is_bare and raw.FPDFAnnot_GetSubtype(annotation) in OMITTED and not flags & UNSEEN:
                raw.FPDFAnnot_SetFlags(annotation, flags | raw.FPDF_ANNOT_FLAG_HIDDEN)
                cleanup.callback(raw.FPDFAnnot_SetFlags, annotation, flags)
                found.append(annotation)

        def draw(image: Image) -> None:
            for annotation in found:
                _Drawing(image, page, size, annotation).draw()

        yield draw


class _Drawing:
    def __init__(self, image: Image, page: Any, size: Size, annotation: Any) -> None:
        self._pen, self._page, self._size = ImageDraw.Draw(image), page, size
        self._annotation = annotation
        self._scale = math.sqrt(math.prod(size) / math.prod(page.get_size()))  # pixels in a point
        raw.FPDFAnnot_GetRect(annotation, rect := raw.FS_RECTF())
        corners = self._pixel(rect.left, rect.top), self._pixel(rect.right, rect.bottom)
        (self._left, self._right), (self._top, self._bottom) = map(
            sorted, zip(*corners, strict=True)
        )

    def draw(self) -> None:
        kind = raw.FPDFAnnot_GetSubtype(self._annotation)
        left, top, right, bottom = self._left, self._top, self._right, self._bottom
        if kind == raw.FPDF_ANNOT_FREETEXT:
            self._write(self._text(b"Contents"), TEXT_POINTS, "black")  # its colour is its ground's
        elif kind == raw.FPDF_ANNOT_STAMP:
            self._line([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
            self._write(self._text(b"Name") or "Draft", STAMP_POINTS, self._colour())
        elif kind == raw.FPDF_ANNOT_CARET:
            self._line([(left, bottom), ((left + right) // 2, top), (right, bottom)])
        elif kind == raw.FPDF_ANNOT_LINE:
            if raw.FPDFAnnot_GetLine(self._annotation, a := raw.FS_POINTF(), b := raw.FS_POINTF()):
                self._line([self._pixel(a.x, a.y), self._pixel(b.x, b.y)])
        else:
            vertices = (raw.FS_POINTF * raw.FPDFAnnot_GetVertices(self._annotation, None, 0))()
            raw.FPDFAnnot_GetVertices(self._annotation, vertices, len(vertices))
            points = [self._pixel(vertex.x, vertex.y) for vertex in vertices]
            self._line(points + points[:1] * (kind == raw.FPDF_ANNOT_POLYGON))

    def _pixel(self, x: float, y: float) -> Point:
        column, row = ctypes.c_int(), ctypes.c_int()
        raw.FPDF_PageToDevice(self._page, 0, 0, *self._size, 0, x, y, column, row)
        return column.value, row.value

    def _colour(self) -> tuple[int, ...]:
        channels = [ctypes.c_uint() for _ in "rgba"]
        raw.FPDFAnnot_GetColor(self._annotation, raw.FPDFANNOT_COLORTYPE_Color, *channels)
        return tuple(channel.value for channel in channels[:3])

    def _text(self, key: bytes) -> str:
        length = raw.FPDFAnnot_GetStringValue(self._annotation, key, None, 0)
        text = (raw.FPDF_WCHAR * (length // 2))()
        raw.FPDFAnnot_GetStringValue(self._annotation, key, text, length)
        return bytes(text)[:-2].decode("utf-16-le", "replace")[:MAX_CHARS]

    def _line(self, points: list[Point]) -> None:
        self._pen.line(points, self._colour(), max(1, round(self._scale)))

    def _write(self, text: str, points: int, colour: Any) -> None:
        margin, pixels = 2 * self._scale, max(LEAST_TEXT_PIXELS, points * self._scale)
        while True:
            font = ImageFont.truetype(FONT, pixels)
            lines = _wrapped(text, font, self._right - self._left - 2 * margin)
            if len(lines) * pixels * 1.2 <= self._bottom - self._top or pixels < LEAST_TEXT_PIXELS:
                break
            pixels *= 0.8
        for number, line in enumerate(lines):
            self._pen.text(
                (self._left + margin, self._top + number * pixels * 1.2), line, colour, font
            )


def _wrapped(text: str, font: ImageFont.FreeTypeFont, width: float) -> list[str]:
    """Breaks at a space where a line has one, which Chinese and Japanese do not."""
    lines = []
    for paragraph in text.splitlines():
        line = ""
        for character in paragraph:
            if line and font.getlength(line + character) > width:
                head, _, tail = line.rpartition(" ")
                lines.append(head or tail)
                line = tail if head else ""
            line += character
        lines.append(line)
    return lines
