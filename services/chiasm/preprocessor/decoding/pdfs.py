"""A PDF's pages, as a viewer shows them."""

import math

import pypdfium2 as pdfium
from PIL.Image import Image
from pypdfium2 import raw

from chiasm.errors import InvalidRequest
from chiasm.models.media import MediaRules, Size
from chiasm.preprocessor.decoding.images import check_pixels

PIXELS_PER_POINT = 2  # 144 dpi, at which small print can be read
# Slides, receipts and scans declare all manner of paper sizes, so the area is held between these.
MIN_PIXELS, MAX_PIXELS = 1_000_000, 16_000_000
LOCKED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
WHITE = (255, 255, 255, 255)
DRAWING = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER


class PdfFile:
    """A PDF. `size` and `decode` refer to the page that `turn_to` last selected. Scripts are not
    run, and links are not followed."""

    def __init__(self, file: bytes, max_pixels: int, rules: MediaRules) -> None:
        try:
            self._document = document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            if error.err_code in LOCKED:
                raise _invalid("is locked. Send a copy that opens without a password") from None
            raise _invalid("is damaged, or has no pages") from None
        # PDFium would mend a file that was cut short, and leave what is lost blank.
        ends = b"%%EOF" in file.rstrip(b"\0")[-4096:]
        if not ends and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
            raise _invalid("is damaged: its end is missing")
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise _invalid("is an XFA form, which only Adobe Reader shows. Print it to a new PDF")
        document.init_forms()
        if document.formenv:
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
        page = self._document[self._page]
        drawing = (bitmap, page, 0, 0, *self.size, 0, DRAWING)
        raw.FPDF_RenderPageBitmap(*drawing)
        if self._document.formenv:
            raw.FPDF_FFLDraw(self._document.formenv, *drawing)
        page.close()
        image: Image = bitmap.to_pil()
        return image


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"The PDF {problem}.", code="invalid_document")
