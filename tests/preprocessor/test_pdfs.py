"""A page comes out as a viewer shows it."""

import numpy as np
import pytest
from reportlab.lib.colors import white
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.lib.utils import ImageReader

from chiasm.preprocessor.decoding.jobs import Recipe
from tests.support.documents import pdf
from tests.support.photos import noise
from tests.support.towers import family_of


@pytest.fixture
def shown(tiny):
    def first_page(file, family="kimi-k2.5"):
        return next(Recipe("document", family_of(tiny(family)).media, 10**8).open(file)[1]())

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
