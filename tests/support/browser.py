"""Headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def opened(url):
    """The page. It must end with no script error, and have asked no other server for anything."""
    program = next(filter(None, map(shutil.which, NAMES)), None)
    assert program, "Chromium is missing; `make test` installs it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        page, errors, asked = browser.new_page(viewport={"width": 900, "height": 640}), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        yield page
        assert errors == []
        assert [other for other in asked if not other.startswith((url, "data:"))] == []
