"""A ten-page report and its revision, as a PDF or as the pictures that stock vLLM needs."""

import random
from functools import partial

import pypdfium2

from chiasm_loadtest.pictures import SYLLABLES
from tests.support.documents import file_part, pdf
from tests.support.photos import user

NUM_PAGES, REVISED_PAGE = 10, 4
PAGE_POINTS = (612, 792)
# This gives 1582x2048 pixels, as Chiasm draws a page for SmolVLM2, so both sides see the same.
PIXELS_PER_POINT = 2.5848
QUESTION = "What is this report about?"


def _write(seed, canvas):
    chance = random.Random(seed)
    for top in range(740, 60, -18):
        canvas.drawString(50, top, "".join(chance.choices(SYLLABLES, k=40)))


def report(revised):
    seeds = [f"page {number}" for number in range(1, NUM_PAGES + 1)]
    if revised:
        seeds[REVISED_PAGE - 1] += ", revised"
    return pdf(*(partial(_write, seed) for seed in seeds), size=PAGE_POINTS)


def as_pdf(file):
    return [user(file_part(file, detail="low"), QUESTION)]


def as_pictures(file):
    pages = pypdfium2.PdfDocument(file)
    drawn = [page.render(scale=PIXELS_PER_POINT).to_pil() for page in pages]
    return [user(*drawn, QUESTION)]
