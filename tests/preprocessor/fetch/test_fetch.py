"""Against our own loopback servers only."""

import gzip

import pytest

from chiasm.preprocessor.fetch.fetcher import Fetcher
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.runtime.budget import Budget
from chiasm.runtime.errors import InvalidRequest, TooLarge
from tests.support.web import redirect, web_server

FILE = b"the file"
SIGNED = "/a%2Fb%7e//c.png?X-Sig=a%2Bb%3D%7E+c&d=%2f&e"


@pytest.fixture
def web():
    with web_server() as server:
        server.routes["/file"] = FILE
        yield server


async def fetch(url, allow="127.0.0.1", **options):
    options = PreprocessorOptions(allowed_private_hosts=allow, **options)
    async with Fetcher.open(options) as fetcher:
        return await fetcher.read(memoryview(url.encode()), 100_000, Budget(10**7).take())


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "127.1"]
)
async def test_loopback_is_refused_by_default_in_any_spelling(web, host):
    with pytest.raises(InvalidRequest) as refusal:
        await fetch(f"http://{host}:{web.server_port}/file", allow=[])
    assert web.seen == []
    if host[-1] not in "13" or host == "127.0.0.1":  # aiohttp refuses the odd forms before we do
        assert refusal.value.code == "media_url_forbidden"


async def test_a_range_or_a_name_can_be_allowed(web):
    assert await fetch(f"{web.url}/file", allow="127.0.0.0/8") == FILE
    assert await fetch(f"http://localhost:{web.server_port}/file", allow="localhost") == FILE
    assert web.seen[0][1]["User-Agent"].startswith("Chiasm/0.")
    with pytest.raises(InvalidRequest, match="allowed-media-domains"):
        await fetch(f"{web.url}/file", allowed_media_domains="localhost")


async def test_the_policy_holds_at_every_hop(web):
    with web_server("127.0.0.2") as private:
        web.routes["/hop"] = redirect(f"{private.url}/file")
        for url, allow in [
            (web.url, "127.0.0.1"),
            (f"http://localhost:{web.server_port}", "localhost"),
        ]:
            with pytest.raises(InvalidRequest, match=r"127\.0\.0\.2 is a private"):
                await fetch(f"{url}/hop", allow=allow)
        assert private.seen == []


async def test_a_few_redirects_are_followed(web):
    web.routes |= {f"/{n}": redirect(f"/{n - 1}" if n > 1 else "file") for n in range(1, 5)}
    assert await fetch(f"{web.url}/3") == FILE
    with pytest.raises(InvalidRequest, match="more than 3 times"):
        await fetch(f"{web.url}/4")


async def test_a_signed_url_is_sent_as_written_after_a_redirect_too(web):
    web.routes |= {SIGNED.partition("?")[0]: FILE, "/hop": redirect(web.url + SIGNED)}
    web.routes["/caf%C3%A9%20au%20lait"] = FILE
    for path in (SIGNED, "/hop", "/café au lait#fragment"):
        assert await fetch(web.url + path) == FILE
    assert [path for path, _ in web.seen[:3]] == [SIGNED, "/hop", SIGNED]


async def test_only_http_is_fetched(web, tmp_path):
    (tmp_path / "file").write_bytes(FILE)
    web.routes["/hop"] = redirect((tmp_path / "file").as_uri())
    for url in ((tmp_path / "file").as_uri(), str(tmp_path / "file"), f"{web.url}/hop", ""):
        with pytest.raises(InvalidRequest, match=r"Give an http\(s\) URL"):
            await fetch(url)


async def test_failures_give_the_cause_and_not_the_query(web):
    def drip(handler):
        handler.answer(200)
        while not web.closing.wait(0.05):
            handler.wfile.write(b".")

    web.routes |= {
        "/forbidden": lambda handler: handler.answer(403),
        "/cut": lambda handler: handler.answer(200, FILE, Content_Length="99"),
        "/slow": drip,
    }
    causes = {"/absent": "404", "/forbidden": "403", "/cut": "incomplete", "/slow": "0.5 seconds"}
    for path, cause in causes.items():
        with pytest.raises(InvalidRequest, match=cause) as failure:
            await fetch(f"{web.url}{path}?signature=secret", fetch_timeout=0.5)
        assert "secret" not in failure.value.message


async def test_size_is_capped_whatever_the_server_declares(web):
    web.routes |= {
        "/declared": lambda handler: handler.answer(200, Content_Length=str(10**12)),
        "/undeclared": bytes(100_001),
        "/packed": lambda h: h.answer(200, gzip.compress(bytes(10**7)), Content_Encoding="gzip"),
    }
    for path in ("/declared", "/undeclared", "/packed"):
        with pytest.raises(TooLarge, match="100,000 bytes"):
            await fetch(web.url + path)
