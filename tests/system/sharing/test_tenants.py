"""Tenants, through the real gateway, preprocessor and encoder."""

import json
import re
from contextlib import ExitStack

import pytest

from chiasm.gateway.tenants import parse_tenants
from chiasm.runtime.host.machine import free_port
from tests.support.clips import Video
from tests.support.photos import file_of, image_part, noise, user
from tests.support.processes import run_chiasm, unfinished_upload, wait_until
from tests.support.replies import CHAT, HELLO, error_of
from tests.support.scripted import scripted_stack
from tests.support.web import web_server

TENANTS = """\
tenants:
  - name: flood
    keys: [flood-key]
  - name: search
    keys: [search-key, second-key]
    weight: 2
  - name: friend
    keys: [friend-key]
    max_requests: 1
    shares_cache_with: [search]
"""


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    (file := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text(TENANTS)
    with scripted_stack(
        tiny("kimi-k2.5"),
        gateway={"tenants": file, "api_key": "plain-key", "max_requests": 8},
        preprocessor={
            "allowed_private_hosts": "127.0.0.1",
            "decode_workers": 1,
            "max_media_requests": 4,
            "max_pixel_bytes": "200MiB",
        },
        encoder={"encoder_threads": 1},
        max_model_len=200_000,
    ) as stack:
        stack.file = file
        yield stack


@pytest.fixture
def stack(running):
    running.decoder.says("ok")
    yield running
    for service in (running, running.preprocessor, running.encoder):
        wait_until(lambda: service.metric("chiasm_budget_used") == 0, 60)  # noqa: B023


def post(stack, key, *messages, **fields):
    body = {"messages": messages or HELLO} | fields
    return stack.http.post(CHAT, json=body, headers={"authorization": f"Bearer {key}"})


def send(stack, cleanup, key, *messages):
    """Sends a request whose answer nobody reads."""
    body = json.dumps({"messages": messages}).encode()
    cleanup.enter_context(unfinished_upload(stack, key, len(body))).sendall(body)


def used(service, budget):
    return service.metric("chiasm_budget_used", budget=budget)


def assert_another_tenant_is_served(stack, seed):
    assert post(stack, "search-key", user(noise((56, 56), seed))).status_code == 200


def test_tenants_share_no_cache_unless_the_file_says_so(stack):
    def was_cached(key, **fields):
        timing = post(stack, key, user(noise((56, 56), 1)), **fields).headers["server-timing"]
        return "cached-units;desc=1" in timing

    keys = ["search-key", "second-key", "friend-key", "flood-key", "plain-key"]
    assert list(map(was_cached, keys)) == [False, True, True, False, False]
    salts = [start.cache_salt for start in stack.decoder.starts]  # these part the prefix cache
    assert [salts.index(salt) for salt in salts] == [0, 0, 0, 3, 4]
    assert not was_cached("plain-key", cache_salt=salts[0])


def test_slow_uploads_fill_an_idle_gateway_and_shut_nobody_out(stack):
    with ExitStack() as flood:
        for _ in range(8):
            flood.enter_context(unfinished_upload(stack, "flood-key"))
        wait_until(lambda: used(stack, "max-requests") == 8)
        assert "--max-requests" in error_of(post(stack, "flood-key"), 429)["message"]
        assert_another_tenant_is_served(stack, 2)


def test_slow_urls_shut_nobody_out(stack):
    with web_server() as web, ExitStack() as flood:
        web.routes["/slow"] = lambda handler: handler.rfile.read(1)
        for _ in range(4):
            send(stack, flood, "flood-key", user(image_part(f"{web.url}/slow")))
        wait_until(lambda: len(web.seen) == 4)
        assert post(stack, "flood-key", user(noise((56, 56)))).status_code == 429
        assert_another_tenant_is_served(stack, 3)


@pytest.mark.parametrize("kind", ["clips", "images"])
@pytest.mark.slow
def test_a_small_request_passes_a_floods_work_in_every_stage(stack, kind):
    if kind == "clips":  # 128 frames each, which would be 77 MB of pixels
        parts = [[Video.noise((448, 448), 128 + n, 2, codec="mpeg4")] for n in range(4)]
    else:
        files = [image_part(file_of(noise((448, 448), seed), "JPEG")) for seed in range(259)]
        parts = [files[n : n + 256] for n in range(4)]
    with ExitStack() as flood:
        send(stack, flood, "flood-key", user(*parts[0]))
        assert wait_until(lambda: used(stack.preprocessor, "max-pixel-bytes")) <= 50 * 2**20
        for more in parts[1:]:
            send(stack, flood, "flood-key", user(*more))
        wait_until(lambda: stack.encoder.metric("chiasm_encoder_backlog_patches") > 40_000, 60)
        with stack.encoder.growth("chiasm_encoded_patches_total") as encoded:
            assert_another_tenant_is_served(stack, len(kind))
            assert encoded() < stack.encoder.metric("chiasm_encoder_backlog_patches")


def test_a_tenants_own_limit(stack):
    with unfinished_upload(stack, "friend-key"):
        wait_until(lambda: used(stack, "max-requests") == 1)
        assert error_of(post(stack, "friend-key"), 429)["code"] == "tenant_limit"
        assert_another_tenant_is_served(stack, 4)


def test_usage_and_wrong_keys_are_logged_and_counted_without_secrets(stack):
    def logged(reply):
        wait_until(lambda: reply.headers["x-request-id"] in stack.log)
        (line,) = re.findall(f".*{reply.headers['x-request-id']}.*", stack.log)
        return json.loads(line)

    post(stack, "search-key")
    with stack.growth("chiasm_tenant_tokens_total", tenant="search", kind="prompt") as counted:
        reply = post(stack, "search-key", user(noise((56, 56), 7), "private words"))
        line, usage = logged(reply), reply.json()["usage"]
        assert counted() == line["prompt_tokens"] == usage["prompt_tokens"]
    expected = {"tenant": "search", "client": "127.0.0.1", "route": CHAT, "status": 200}
    assert expected.items() <= line.items()
    assert line["completion_tokens"] == usage["completion_tokens"]
    assert {"fetch_seconds", "preprocess_seconds", "encode_seconds", "prefill_seconds"} < {*line}
    with stack.growth("chiasm_auth_failures_total", cause="wrong_key") as refused:
        assert logged(post(stack, "guessed-key"))["client"] == "127.0.0.1"
        assert refused() == 1
    assert not re.search(
        "[a-z]-key|private words|base64", stack.log + stack.http.get("/metrics").text
    )


def test_the_file_is_read_again_and_a_broken_one_changes_nothing(stack):
    try:
        stack.file.write_text(TENANTS.replace("second-key", "new-key"))
        wait_until(lambda: post(stack, "new-key").status_code == 200)
        assert post(stack, "second-key").status_code == 401
        stack.file.write_text("")
        wait_until(lambda: stack.metric("chiasm_reload_failed", flag="tenants"))
        assert [post(stack, key).status_code for key in ("new-key", "none")] == [200, 401]
    finally:
        stack.file.write_text(TENANTS)
    wait_until(lambda: not stack.metric("chiasm_reload_failed"))


@pytest.mark.parametrize(
    "file",
    [
        TENANTS.replace("\n", "\r\n").encode("utf-8-sig"),
        TENANTS.encode("utf-16"),
        json.dumps(
            {"tenants": [{"name": "search", "keys": ["second-key\n"], "weight": 2}]}, indent="\t"
        ).encode(),
    ],
    ids=["Windows", "PowerShell", "JSON"],
)
def test_the_file_as_editors_save_it(file):
    assert parse_tenants(file).find(b"second-key").share.weight == 2


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[flood-key]", "[12345]", "tenants.0.keys.0: it must be text; put it in quotes"),
        ("[flood-key]", "['']", "printable"),
        ("[flood-key]", "[flood-key", "line 4 is not YAML"),
        ("[flood-key]", "[friend-key]", "flood and friend have the same key"),
        ("name: flood", "name: search", "two tenants are named search"),
        ("weight: 2", "wieght: 2", "tenants.1.wieght"),
        ("weight: 2", "keys: [a]", "line 4 has a field twice"),
        ("[search]", "[serach]", "serach, which is no tenant"),
        ("[search]", "[search, flood]", "flood would share a cache with search through friend"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_no_key_is(old, new, words):
    with pytest.raises(ValueError, match=re.escape(words)) as refusal:
        parse_tenants(TENANTS.replace(old, new).encode())
    assert not re.search("-key|12345", str(refusal.value).replace("--api-key", ""))


@pytest.mark.parametrize("path", ["", "absent.yaml"])
def test_a_missing_file_does_not_open_the_server(tiny, path):
    run = run_chiasm("gateway", tiny("smolvlm"), f"--tenants={path}", "--port", free_port())
    assert (run.returncode, "--tenants" in run.stderr) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("  - ", "\t- ", "line 2 is indented with a tab"), ("keys: ", "keys:\xa0", "non-breaking"),
     ("tenants", "```yaml\ntenants", "code fence")],
)  # fmt: skip
def test_a_slip_that_nobody_sees_is_named(old, new, cause):
    file = "tenants:\n  - name: search\n    keys: [key-one]\n"
    with pytest.raises(ValueError, match=cause):
        parse_tenants(file.replace(old, new).encode())
