import asyncio
import base64

import pytest
from playwright.sync_api import expect

from chiasm.errors import Unavailable
from tests.support.browser import opened
from tests.support.clips import Video
from tests.support.photos import file_of, noise
from tests.support.processes import Gateway, wait_until

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)><b>bold"
HAND_OVER = """([kind, name, type, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
  const paste = new ClipboardEvent("paste", { clipboardData: files });
  document.dispatchEvent(kind === "paste" ? paste : new DragEvent("drop", { dataTransfer: files }));
}"""


def hand_over(page, kind, name, media_type, file):
    page.evaluate(HAND_OVER, [kind, name, media_type, base64.b64encode(file).decode()])
    expect(page.locator("#attachments")).to_contain_text(name)


def ask(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def test_asking_twice_shows_the_cache_and_markup_stays_text(k25):
    k25.decoder.says(f"Let me see {MARKUP}</think>It is {MARKUP}")
    with opened(k25.url) as page:
        expect(page.locator("#detail")).to_have_value("low")
        hand_over(page, "paste", f"{MARKUP}.png", "image/png", file_of(noise((90, 60), 500)))
        hand_over(page, "drop", "clip.mp4", "video/mp4", Video.noise((64, 64), 3, fps=1).file)
        ask(page, MARKUP)
        expect(page.locator(".summary")).to_contain_text("0 of 2 image units from the cache")
        expect(page.locator(".stages span")).to_contain_text(
            ["fetch", "preprocess", "encode", "first token"]
        )
        expect(page.locator(".assistant .text")).to_have_text(f"It is {MARKUP}")
        expect(page.locator(".thought p")).to_be_hidden()
        page.click("summary")
        assert page.inner_text(".thought p") == f"Let me see {MARKUP}"

        ask(page, "And now?")
        expect(page.locator(".summary").nth(1)).to_contain_text("2 of 2 image units from the cache")
        assert f"It is {MARKUP}" in k25.decoder.prompt
        assert page.locator("b, img[src=x]").count() == 0


def test_errors_are_readable_and_do_not_spoil_the_chat(smol):
    with opened(smol.url) as page:
        page.set_input_files(
            "#files", {"name": "scan.png", "mimeType": "image/png", "buffer": b"%PDF-1.4"}
        )
        expect(page.locator("#attachments")).to_contain_text("scan.png")
        ask(page, "Read this.")
        expect(page.locator("#error")).to_contain_text("scan.png: The file is a PDF")
        expect(page.locator("#text")).to_have_value("Read this.")

        page.get_by_label("Remove").click()
        smol.decoder.says("one", then=Unavailable("The engine has died."))
        page.click("#send")
        expect(page.locator("#error")).to_have_text("The engine has died.")

        smol.decoder.says("one two", then=asyncio.Event().wait)
        page.click("#send")
        expect(page.locator(".assistant .text")).to_have_text("one two")  # before the answer ends
        page.get_by_text("Stop").click()
        expect(page.locator(".summary")).to_have_text("stopped")
        wait_until(lambda: smol.decoder.num_active == 0)
        assert smol.decoder.prompt.count("Read this.") == 1

        page.click("#clear")
        expect(page.locator("#welcome")).to_be_visible()


def test_the_page_asks_for_a_key(smol):
    peers = {"preprocessor_peers": smol.preprocessor.address, "decoder_peers": smol.decoder.address}
    with (
        Gateway(smol.model, api_key="secret", **peers).wait_ready() as gateway,
        opened(gateway.url) as page,
    ):
        expect(page.locator("#error")).to_contain_text("needs an API key")
        for key, complaint in (("wrong", "That API key was refused."), ("secret", "")):
            page.fill("#key", key)
            page.press("#key", "Tab")
            expect(page.locator("#error")).to_have_text(complaint)
        expect(page.locator("#detail")).to_have_value("low")
        ask(page, "Hello")
        expect(page.locator(".assistant .text")).to_have_text("ok")
