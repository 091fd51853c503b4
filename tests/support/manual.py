"""The manual's pages and their blocks of code."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
URL = "http://127.0.0.1:8000"


def blocks(language, *pages):
    """Of the pages with these names, or else of all."""
    texts = (page.read_text() for page in PAGES if not pages or page.name in pages)
    found = re.findall(rf"```{language}\n(.*?)```", "\n".join(texts), re.DOTALL)
    assert found
    return [textwrap.dedent(block) for block in found]


def block(language, page, word):
    (found,) = [block for block in blocks(language, page) if word in block]
    return found
