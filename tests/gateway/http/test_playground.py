import asyncio
import base64
import mimetypes
import re
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import expect

from chiasm.runtime.errors import Overloaded, Unavailable
from tests.support.browser import opened
from tests.support.clips import Video
from tests.support.documents import pdf
from tests.support.fleet import FleetGateway, entry
from tests.support.photos import file_of, noise, user
from tests.support.processes import wait_until
from tests.support.recordings import FORMATS, recording
from tests.support.scripted import ScriptedDecoder, another_gateway

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)><b>bold"
CHAT_URL = "**/v1/chat/completions"
PICTURE, BAD = ("noise.png", file_of(noise((160, 90), 501))), ("scan.png", b"%PDF-1.4")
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
            ["sending", "fetch", "preprocess", "encode", "prefill", "writing"]
        )
        expect(page.locator(".assistant .text")).to_have_text(f"It is {MARKUP}")
        expect(page.locator(".reasoning p")).to_be_hidden()
        page.click("summary")
        assert page.inner_text(".reasoning p") == f"Let me see {MARKUP}"

        ask(page, "And now?")
        expect(page.locator(".summary").nth(1)).to_contain_text("2 of 2 image units from the cache")
        assert f"It is {MARKUP}" in k25.decoder.prompt
        assert page.locator("b, img[src=x]").count() == 0


def choose(page, *files):
    """Each is a name and its bytes."""
    listed = [
        {"name": name, "mimeType": mimetypes.guess_type(name)[0] or "", "buffer": content}
        for name, content in files
    ]
    page.set_input_files("#files", listed)


def attach(page, *files):
    choose(page, *files)
    expect(page.locator("#attachments")).to_contain_text(files[-1][0])
    expect(page.locator(".loading")).to_have_count(0)


def hold_requests(page):
    """The list that gets each chat request, which then waits for its `continue_` or `fulfill`."""
    held = []
    page.route(CHAT_URL, lambda route: held.append(route))
    return held


def last_held(page, held):
    expect(page.locator("#send")).to_have_text("Stop")
    wait_until(lambda: page.evaluate("1") and held)
    return held.pop()


def summary(page):
    return page.locator(".summary").last


def test_a_refused_file_is_named_and_its_question_comes_back(smol):
    with opened(smol.url) as page:
        attach(page, BAD)
        held = hold_requests(page)
        ask(page, "Read this.")
        page.fill("#text", "And more.")
        last_held(page, held).continue_()
        expect(page.locator("#error")).to_contain_text("scan.png: The PDF is damaged")
        expect(page.locator("#text")).to_have_value("Read this.\nAnd more.")
        page.get_by_label("Remove scan.png").click()
        expect(page.locator("#error")).to_be_hidden()
        expect(page.locator("#text")).to_be_focused()


def test_a_turn_stopped_before_its_file_is_refused_does_not_spoil_the_chat(smol):
    with opened(smol.url) as page:
        attach(page, BAD)
        held = hold_requests(page)
        ask(page, "Read this.")
        last_held(page, held)
        page.click("#send")
        page.get_by_label("Remove scan.png").click()
        page.unroute(CHAT_URL)
        ask(page, "Hello")
        expect(page.locator(".assistant .text")).to_have_text("ok")
        assert "Read this." not in smol.decoder.prompt


def test_a_new_chat_keeps_nothing_even_of_a_turn_under_way(smol):
    with opened(smol.url) as page:
        attach(page, PICTURE)
        held = hold_requests(page)
        ask(page, "First.")
        last_held(page, held)
        attach(page, BAD)
        page.fill("#text", "Second.")
        page.click("#clear")
        expect(page.locator("#send")).to_have_text("Send")
        expect(page.locator("#welcome")).to_be_visible()
        assert (page.input_value("#text"), page.inner_text("#attachments")) == ("", "")


def test_a_double_click_sends_once_and_a_stopped_answer_keeps_its_timing(smol):
    smol.decoder.says("one two", then=asyncio.Event().wait)
    with opened(smol.url) as page:
        attach(page, PICTURE)
        page.dblclick("#send")
        expect(page.locator(".assistant .text")).to_have_text("one two")
        expect(page.locator("#send")).to_have_text("Stop")
        page.wait_for_timeout(1100)
        page.click("#send")
        expect(summary(page)).to_contain_text(
            re.compile("of 1 image unit from the cache · stopped")
        )
        wait_until(lambda: smol.decoder.num_active == 0)
        shown = [*page.locator(".stages span").all_inner_texts(), summary(page).inner_text()]
        times = [re.search(r"([\d.]+) (m?s)", text).groups() for text in shown]
        *stages, whole = (float(n) / (1000 if unit == "ms" else 1) for n, unit in times)
        assert stages[-1] >= 1.1
        assert sum(stages) == pytest.approx(whole, abs=0.25)


@pytest.mark.parametrize("fault", ["engine", "connection"])
def test_an_answer_that_breaks_off_stays_with_a_note(smol, fault):
    broken = Unavailable("The engine has died.") if fault == "engine" else asyncio.Event().wait
    smol.decoder.says("one two", then=broken)
    with another_gateway(smol) as gateway, opened(gateway.url) as page:
        ask(page, "Count.")
        expect(page.locator(".assistant .text")).to_have_text("one two")
        if fault == "connection":
            gateway.kill()
        note = "The engine has died." if fault == "engine" else "The connection was lost"
        expect(summary(page)).to_contain_text(note)
        expect(page.locator(".text")).to_have_text(["Count.", "one two"])


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (Overloaded("Full."), "is busy"),
        (Unavailable("Gone."), "is down"),
        (None, "Start a new chat"),
    ],
)
def test_a_refusal_says_what_to_do(smol, refusal, advice):
    smol.decoder.says("", then=refusal)
    with opened(smol.url) as page:
        ask(page, "Hello" if refusal else "word " * 20000)
        expect(page.locator("#error")).to_contain_text(advice)


def test_a_change_of_detail_holds_for_earlier_pictures_and_a_reload_asks_first(smol):
    with opened(smol.url) as page:
        expect(page.locator("#detail")).to_have_value("low")
        attach(page, PICTURE)
        ask(page, "What?")
        expect(summary(page)).to_contain_text("of 1 image unit ")
        page.select_option("#detail", "auto")
        ask(page, "Look closer.")
        expect(summary(page)).to_contain_text("of 13 image units")
        dialogs = []
        page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.dismiss()))
        page.evaluate("setTimeout(() => location.reload())")
        assert wait_until(lambda: page.wait_for_timeout(50) or dialogs) == ["beforeunload"]
        expect(page.locator(".summary")).to_have_count(2)


def test_a_page_that_opens_before_the_server_is_up_recovers(smol):
    with opened(smol.url) as page:
        page.route("**/v1/models", lambda route: route.abort(), times=1)
        page.reload()
        expect(page.locator("#connection")).to_have_text("The server cannot be reached.")
        expect(page.locator("#model")).to_have_value(smol.model)
        expect(page.locator("#detail")).to_have_value("low")
        expect(page.locator("#connection")).to_be_hidden()


def test_the_view_stays_where_its_reader_put_it(smol):
    smol.decoder.says("line\n" * 80, then=asyncio.Event().wait)
    with opened(smol.url) as page:
        ask(page, "Go.")
        wait_until(lambda: page.inner_text(".assistant .text").count("line") == 80)
        assert page.evaluate("chat.scrollTop") > 500
        page.evaluate("chat.scrollTop = 0")
        page.click("#send")
        expect(summary(page)).to_contain_text("stopped")
        assert page.evaluate("chat.scrollTop") == 0


def test_seven_photos_on_a_phone(smol):
    with opened(smol.url) as page:
        page.set_viewport_size({"width": 390, "height": 660})
        attach(page, *((f"a-photo-with-a-long-name-{n}.png", PICTURE[1]) for n in range(7)))
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        button = page.locator("#attachments button").first.bounding_box()
        assert min(button["width"], button["height"]) >= 44


def test_a_pdf_is_read_and_the_copied_code_sends_the_same_request(smol, tmp_path):
    files = [PICTURE, ("it's $HOME.pdf", pdf("One", "Two"))]
    for name, content in files:
        (tmp_path / name).write_bytes(content)
    with opened(smol.url) as page:
        expect(page.locator("#detail")).to_have_value("low")
        attach(page, *files)
        ask(page, 'It\'s "$(id)" `x` %s \\n é 🙂?')
        expect(summary(page)).to_contain_text("of 3 image units")
        sent = smol.decoder.prompt
        page.click("#showCode")
        for language, program in (("curl", "sh"), ("Python", sys.executable)):
            page.select_option("#language", language)
            smol.chat(user("Something else."))
            code = page.input_value("#snippet")
            assert "ok" in subprocess.check_output([program, "-c", code], cwd=tmp_path, text=True)
            assert smol.decoder.prompt == sent


def test_the_picker_knows_what_each_model_takes(smol, tiny, tmp_path):
    aria = tiny("aria")  # which takes no video
    with ExitStack() as running:
        decoders = [ScriptedDecoder(smol.model, adapters=["invoices"]), ScriptedDecoder(aria)]
        seeing, other = map(running.enter_context, decoders)
        media = {"preprocessor_peers": smol.preprocessor.address}
        models = [entry(seeing, "chat", **media), entry(other, "starting")]
        gateway = running.enter_context(FleetGateway(tmp_path, models)).wait_for("chat")
        page = running.enter_context(opened(gateway.url))
        expect(page.locator("#model option")).to_have_text(
            ["chat (pictures, clips)", "starting (not ready)", "invoices (pictures, clips)"]
        )
        choose(page, ("note.mp3", b"ID3\3"))
        expect(page.locator("#error")).to_have_text("chat does not take files like note.mp3.")
        page.select_option("#model", "starting")
        expect(page.locator("#attach")).to_be_enabled()
        expect(page.locator("#files")).to_have_attribute("accept", "image/*,.heic,.pdf,text/*")
        page.select_option("#model", "invoices")
        ask(page, "Hello")
        expect(page.locator(".assistant .text")).to_have_text("ok")
        assert seeing.starts[-1].adapter == "invoices"


def test_the_page_asks_for_a_key_and_names_every_file_that_is_too_large(smol):
    with (
        another_gateway(smol, api_key="secret", max_body_bytes=2000) as gateway,
        opened(gateway.url) as page,
    ):
        expect(page.locator("#connection")).to_contain_text("needs an API key")
        for key, complaint in (("wrong", "That API key was refused."), ("secret", "")):
            page.fill("#key", key)
            page.press("#key", "Tab")
            expect(page.locator("#connection")).to_have_text(complaint)
        expect(page.locator("#detail")).to_have_value("low")
        choose(page, ("a.png", bytes(3000)), ("b.png", bytes(3000)))
        expect(page.locator("#error")).to_contain_text(re.compile("a.png is too large.*b.png is"))
        ask(page, "Hello")
        expect(page.locator(".assistant .text")).to_have_text("ok")


SLOW_READS = """() => {
  const read = FileReader.prototype.readAsDataURL;
  FileReader.prototype.readAsDataURL = function (file) {
    window.finishRead = () => read.call(this, file);
  };
}"""


def test_send_waits_for_a_file_that_is_being_read(smol):
    with opened(smol.url) as page:
        page.evaluate(SLOW_READS)
        choose(page, PICTURE)
        ask(page, "What is it?")
        expect(page.locator("#send")).to_have_text("Stop")
        wait_until(lambda: page.evaluate("Boolean(window.finishRead)"))
        page.evaluate("finishRead()")
        expect(summary(page)).to_contain_text("image unit")
        assert len(smol.decoder.starts) == 1


def test_code_is_of_the_request_under_way_and_tells_namesakes_apart(smol):
    smol.decoder.says("one", then=asyncio.Event().wait)
    with opened(smol.url) as page:
        for seed in (1, 2):
            hand_over(page, "paste", "image.png", "image/png", file_of(noise((60, 60), seed)))
        ask(page, "Compare.")
        expect(page.locator(".assistant .text")).to_have_text("one")
        page.fill("#text", "Not sent.")
        page.click("#showCode")
        code = page.input_value("#snippet")
        assert re.findall("base64 < '(.*?)'", code) == ["image.png", "image (2).png"]
        assert ("Compare." in code, "Not sent." in code) == (True, False)
        page.context.grant_permissions(["clipboard-read"])
        page.click("#copyCode")
        assert page.evaluate("navigator.clipboard.readText()") == code


def test_a_question_that_did_not_fit_is_kept_for_the_new_chat(smol):
    with opened(smol.url) as page:
        ask(page, question := "wo rd" * 1100)
        expect(summary(page)).to_contain_text("tokens in")
        ask(page, question * 2)
        expect(page.locator("#error")).to_contain_text("Start a new chat")
        page.click("#clear")
        expect(page.locator("#welcome")).to_be_visible()
        assert page.input_value("#text") == question * 2


def test_the_view_follows_an_answer_while_a_file_is_attached(smol):
    smol.decoder.says("line\n" * 80, then=asyncio.Event().wait)
    with opened(smol.url) as page:
        ask(page, "Go.")
        wait_until(lambda: page.inner_text(".assistant .text").count("line") == 80)
        attach(page, PICTURE)
        assert page.evaluate("chat.scrollHeight - chat.scrollTop - chat.clientHeight") < 2


def test_a_refused_file_is_in_view_on_a_phone(smol):
    with opened(smol.url) as page:
        page.set_viewport_size({"width": 390, "height": 660})
        attach(page, *((f"a-photo-with-a-long-name-{n}.png", PICTURE[1]) for n in range(7)), BAD)
        ask(page, "Read.")
        expect(page.locator(".refused")).to_contain_text("scan.png")
        expect(page.locator(".refused")).to_be_in_viewport(ratio=0.9)


def test_a_files_bytes_decide_what_it_is(smol):
    clip = Video.noise((64, 64), 3, fps=1).file
    files = [("photo", PICTURE[1]), ("clip.png", clip), ("scan.jpg", pdf("A")), ("t.mp4", b"a,b\n")]
    with opened(smol.url) as page:
        attach(page, *files)
        held = hold_requests(page)
        ask(page, "Read.")
        (message,) = (route := last_held(page, held)).request.post_data_json["messages"]
        kinds = [part["type"] for part in message["content"]]
        assert kinds == ["image_url", "video_url", "file", "file", "text"]
        route.continue_()
        expect(page.locator(".assistant .text")).to_have_text("ok")
        for format in FORMATS:
            choose(page, (f"{format}.png", recording([np.zeros(9600, "float32")], 48000, format)))
            expect(page.locator("#error")).to_contain_text(f"does not take files like {format}.png")


def test_advice_is_such_as_the_page_can_follow(smol):
    with opened(smol.url) as page:
        attach(page, ("long.pdf", pdf(*["A"] * 101)))
        ask(page, "Read.")
        limit = "The file has 101 pages, and the limit is 100 at a time."
        expect(page.locator("#error")).to_have_text(
            f"long.pdf: {limit} Attach a file with fewer pages."
        )


def test_a_long_models_name_is_shown_whole(smol):
    name = "a-research-group/" + "Long-" * 12 + "Instruct"
    with another_gateway(smol, served_model_name=name) as gateway, opened(gateway.url) as page:
        expect(page.locator("#model")).to_have_value(name)
        width = page.locator("#model").bounding_box()["width"]
        page.evaluate("model.style = 'position: fixed; width: max-content; max-width: none'")
        assert width >= page.locator("#model").bounding_box()["width"] - 1
