"""A page comes out as a viewer shows it."""

from io import BytesIO

import numpy as np
import pypdfium2 as pdfium
import pytest
from reportlab.lib.colors import white
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfmetrics
from reportlab.pdfbase.pdfdoc import PDFArray, PDFDictionary, PDFName, PDFString

from chiasm.preprocessor.workers.jobs import DecodeOptions
from chiasm.runtime.errors import InvalidRequest
from tests.support.documents import pdf
from tests.support.photos import noise
from tests.support.towers import family_of


@pytest.fixture
def shown(tiny):
    def first_page(file, family="kimi-k2.5"):
        return next(DecodeOptions("document", family_of(tiny(family)).media, 10**8).open(file)[1]())

    return first_page


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_scan_keeps_its_colours_and_is_turned(shown, degrees):
    scan = noise((300, 300))

    def draw(canvas):
        canvas.setPageRotation(degrees)
        canvas.drawImage(ImageReader(scan), 0, 0, 300, 300)

    page = np.asarray(shown(pdf(draw, size=(300, 300))).resize(scan.size), float)
    assert np.abs(page - np.rot90(np.asarray(scan), -degrees // 90)).mean() < 3


def test_a_forms_values_are_shown_without_a_highlight(shown):
    def form(value):
        field = {"name": "total", "x": 100, "y": 400, "borderWidth": 0, "fillColor": white}
        return pdf(lambda canvas: canvas.acroForm.textfield(value=value, **field))

    assert np.asarray(shown(form(""))).min() == 255
    assert (np.asarray(shown(form("4,210 euros"))) < 100).sum() > 500


def test_a_file_that_only_forbids_copying_opens(shown):
    guarded = pdf("One", encrypt=StandardEncryption("", "owner", canCopy=0))
    assert shown(guarded) == shown(b"\xef\xbb\xbf" + pdf("One")) == shown(pdf("One"))


def test_a_page_is_drawn_at_the_models_resolution(shown, tiny):
    edge = family_of(tiny("smolvlm")).media.longest_edge
    for size in [(612, 792), (20, 30), (14000, 14400)]:
        assert shown(pdf("One", size=size), "smolvlm").height == edge


def ink(image):
    return np.asarray(image.convert("L")) < 200


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("textfield", [{"value": "120.00"}, {"value": "975.50"}]),
        ("checkbox", [{"checked": True}, {"checked": False}]),
        ("choice", [{"value": v, "options": ["Red", "Blue"]} for v in ("Red", "Blue")]),
    ],
)
def test_a_page_that_was_split_from_its_form_looks_the_same(shown, kind, values):
    pages = []
    for value in values:
        whole = pdf(lambda c: getattr(c.acroForm, kind)(name="a", x=90, y=400, **value))  # noqa: B023
        (split := pdfium.PdfDocument.new()).import_pages(pdfium.PdfDocument(whole))
        split.save(file := BytesIO())
        pages.append(shown(file.getvalue()))
        assert pages[-1] == shown(whole)
    assert pages[0] != pages[1]


@pytest.mark.parametrize(
    ("font", "texts"),
    [
        ("STSong-Light", ["发票已付款", "合同未签字"]),
        ("HeiseiMin-W3", ["ありがとう", "さようなら"]),
        ("HYSMyeongJo-Medium", ["감사합니다", "안녕하세요"]),
    ],
)
def test_cjk_text_needs_no_embedded_font(shown, font, texts):
    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont(font))

    def page(text):
        return shown(pdf(lambda c: (c.setFont(font, 36), c.drawString(50, 600, text))))

    first, second = map(page, texts)
    assert ink(first).sum() > 2000
    assert first != second  # as boxes in place of the characters would be


def annotated(kind, **entries):
    def draw(canvas):
        common = {"Type": PDFName("Annot"), "Subtype": PDFName(kind), "F": 4}
        place = {"Rect": PDFArray([100, 500, 300, 600]), "C": PDFArray([1, 0, 0])}
        canvas._addAnnotation(PDFDictionary(common | place | entries))

    return pdf(draw)


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        ("Line", {"L": PDFArray([110, 510, 290, 590])}),
        ("Polygon", {"Vertices": PDFArray([110, 510, 290, 590, 200, 510])}),
        ("PolyLine", {"Vertices": PDFArray([110, 510, 290, 590, 200, 510])}),
        ("Caret", {}),
        ("Stamp", {"Name": PDFName("Approved")}),
        ("FreeText", {"Contents": PDFString("Now on Friday " * 9), "DA": PDFString("1 0 0 rg")}),
        ("FreeText", {"Contents": PDFString("改到星期五"), "DA": PDFString("/Helv 12 Tf")}),
    ],
)
def test_an_annotation_with_no_appearance_is_drawn_in_its_place(shown, kind, entries):
    page = shown(annotated(kind, **entries))
    rows, columns = (axis * 612 / page.width for axis in ink(page).nonzero())
    assert len(rows) > 100
    assert 98 < columns.min() < columns.max() < 302
    assert 190 < rows.min() < rows.max() < 294
    assert not ink(shown(annotated(kind, F=2, **entries))).any()  # it is hidden


def test_a_notes_words_show_and_not_only_its_frame(shown):
    first, second = (
        shown(annotated("FreeText", Contents=PDFString(words), DA=PDFString("1 0 0 rg")))
        for words in ("Now Friday", "Now Sunday")
    )
    assert first != second


def test_anything_may_follow_the_end_but_half_an_update(shown):
    file = pdf("One")
    assert shown(file + b"<html>" + b"<p>Thank you.</p>" * 500) == shown(file)
    for cut in (file[: file.rindex(b"endstream") - 20], file + b"9 0 obj\n<</Type/Pa"):
        with pytest.raises(InvalidRequest, match="damaged"):
            shown(cut)


def test_a_portfolio_does_not_pass_as_its_cover(shown):
    def cover(canvas):
        catalogue = canvas._doc.Catalog
        catalogue.__NoDefault__ = [*catalogue.__NoDefault__, "Collection"]
        catalogue.Collection = PDFDictionary({"Type": PDFName("Collection")})

    with pytest.raises(InvalidRequest, match="portfolio"):
        shown(pdf(cover))
    assert ink(shown(pdf("The next file"))).any()
