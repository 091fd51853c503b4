"""A PDF's pages, as a viewer shows them."""

import math
import re
from contextlib import closing

import pypdfium2 as pdfium
from PIL.Image import Image
from pypdfium2 import raw

from chiasm.models.media import MediaRules, Size
from chiasm.preprocessor.formats import annotations, pdfium_setup
from chiasm.preprocessor.formats.images import check_pixels
from chiasm.runtime.errors import InvalidRequest

PIXELS_PER_POINT = 2  # 144 dpi, at which small print can be read
# Slides, receipts and scans declare all manner of paper sizes, so the area is held between these.
MIN_PIXELS, MAX_PIXELS = 1_000_000, 16_000_000
LOCKED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
UPDATE = re.compile(rb"(?:\s|%[^\r\n]*+)*+(?:\d+\s+\d+\s+obj|xref)")
WHITE = (255, 255, 255, 255)
DRAWING = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER


class PdfFile:
    """A PDF. `size` and `decode` refer to the page that `turn_to` last selected. Scripts are not
    run, and links are not followed."""

    def __init__(self, file: bytes, max_pixels: int, rules: MediaRules) -> None:
        pdfium_setup.unsupported.clear()
        try:
            self._document = document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            if error.err_code in LOCKED:
                raise _invalid("is locked. Send a copy that opens without a password") from None
            raise _invalid("is damaged, or has no pages") from None
        if _is_cut_short(file, document):  # PDFium would leave what is lost blank
            raise _invalid("is damaged: its end is missing")
        if raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in pdfium_setup.unsupported:
            raise _invalid("is a portfolio, whose page is only a cover. Send the files in it")
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise _invalid("is an XFA form, which only Adobe Reader shows. Print it to a new PDF")
        # Not by init_forms, which skips a file whose catalogue has no form. A page that was split
        # from a form still has its fields.
        config = raw.FPDF_FORMFILLINFO(version=2)
        forms = raw.FPDFDOC_InitFormFillEnvironment(document, config)
        self._forms = document.formenv = pdfium.PdfFormEnv(forms, config)
        raw.FPDF_RemoveFormFieldHighlight(document.formenv)
        self._max_pixels, self._rules = max_pixels, rules
        self.num_pages: int = len(document)

    def turn_to(self, page: int) -> None:
        try:
            width, height = self._document.get_page_size(page)
        except pdfium.PdfiumError:
            raise _invalid(f"is damaged at page {page + 1}") from None
        area = min(max(width * height * PIXELS_PER_POINT**2, MIN_PIXELS), MAX_PIXELS)
        scale = math.sqrt(min(area, self._max_pixels) / (width * height))
        usual = max(1, int(width * scale + 1e-6)), max(1, int(height * scale + 1e-6))
        self._page = page
        self.size: Size = self._rules.drawing_size(usual)
        if math.prod(self.size) > self._max_pixels:
            self.size = usual
        check_pixels(self.size, self._max_pixels)

    def decode(self) -> Image:
        """Renders the page by PDFium's raw calls, since pypdfium2 cannot draw at an exact size."""
        bitmap = pdfium.PdfBitmap.new_native(*self.size, raw.FPDFBitmap_BGR, rev_byteorder=True)
        bitmap.fill_rect(WHITE, 0, 0, *self.size)
        self._document.formenv = None  # so that loading does not tell the forms of the page
        try:
            page = self._document[self._page]
        finally:
            self._document.formenv = self._forms  # which the document closes
        drawing = (bitmap, page, 0, 0, *self.size, 0, DRAWING)
        with closing(page), annotations.set_aside(page, self.size) as draw_annotations:
            # Only now, or PDFium would give some annotations an empty picture as the page loads.
            raw.FORM_OnAfterLoadPage(page, self._forms)
            raw.FPDF_RenderPageBitmap(*drawing)
            raw.FPDF_FFLDraw(self._forms, *drawing)
            raw.FORM_OnBeforeClosePage(page, self._forms)
            image: Image = bitmap.to_pil()
            draw_annotations(image)
        return image


def _is_cut_short(file: bytes, document: pdfium.PdfDocument) -> bool:
    """Anything may follow the last end marker, except an update that lacks its own end."""
    if (end := file.rfind(b"%%EOF")) < 0:
        return not raw.FPDF_DocumentHasValidCrossReferenceTable(document)
    return bool(UPDATE.match(file, end + len(b"%%EOF"))) and b"startxref" not in file[end:]


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"The PDF {problem}.", code="invalid_document")
