"""Draws the first table of docs/performance.md as docs/performance.svg."""

import math
import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PLOT = PAGE.with_suffix(".svg")
ROW = re.compile(r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+) \(", re.MULTILINE)
WIDTH, ROW_HEIGHT, LABELS_END = 900, 24, 470
LEVEL_X, DECADE = 540, 170  # where a ratio of 1 stands, and the length of a factor of ten


def text(x, y, words, anchor):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(top, label, ratio):
    end = LEVEL_X + DECADE * math.log10(float(ratio))
    left, right = sorted((LEVEL_X, end))
    colour = "#0072b2" if end >= LEVEL_X else "#d55e00"
    size = f'width="{right - left:.1f}" height="16"'
    return (
        text(LABELS_END, top + 13, label, "end")
        + f'<rect x="{left:.1f}" y="{top}" {size} fill="{colour}"/>'
        + text(right + 6, top + 13, ratio, "start")
    )


def draw():
    table = re.search(r"(^\|.*\n)+", PAGE.read_text(), re.MULTILINE)[0]
    rows = ROW.findall(table)
    height = ROW_HEIGHT * (len(rows) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEVEL_X - 8, 22, "Stock vLLM is ahead", "end"),
        text(LEVEL_X + 8, 22, "Chiasm is ahead, by this factor (log scale)", "start"),
        *(bar(36 + ROW_HEIGHT * number, *row) for number, row in enumerate(rows)),
        f'<path d="M{LEVEL_X} 8V{height - 8}" stroke="black"/>',
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PLOT.write_text(draw())
