"""/v1/files, by the official clients, and `file_id` in a prompt."""

import random

import anthropic
import openai
import psutil
import pytest

from tests.support.clips import Video
from tests.support.documents import file_part, pdf
from tests.support.photos import file_of, image_part, noise, user
from tests.support.replies import CHAT, error_of
from tests.support.stores import stored_parts

MIB = 2**20


@pytest.mark.parametrize("size", [0, 5, 4 * MIB, 9 * MIB + 1])
def test_a_file_comes_back_whole_and_its_deletion_removes_the_bytes(gateway, size):
    content, before = random.Random(size).randbytes(size), stored_parts(gateway.place)
    file = gateway.upload(content, "räksmörgås 图.html")
    assert (file.bytes, file.filename, file.expires_at) == (size, "räksmörgås 图.html", None)
    assert gateway.client.files.wait_for_processing(file.id) == file
    download = gateway.client.files.content(file.id)
    assert download.content == content
    assert download.response.headers["content-type"] == "application/octet-stream"
    assert gateway.client.files.delete(file.id).deleted
    assert stored_parts(gateway.place) == before
    with pytest.raises(openai.NotFoundError):
        gateway.client.files.retrieve(file.id)


def test_a_tenant_stores_each_content_once_and_sees_no_others(gateway):
    before, other = sum(stored_parts(gateway.place).values()), gateway.client_of("theirs")
    first, second = (gateway.upload(b"twice" * 20) for _ in range(2))
    assert sum(stored_parts(gateway.place).values()) == before + 100
    theirs = other.files.create(file=("a", b"twice" * 20), purpose="vision")
    assert [file.id for file in other.files.list()] == [theirs.id]
    for call in (other.files.retrieve, other.files.content, other.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(first.id)
    part = {"type": "file", "file": {"file_id": first.id}}
    with pytest.raises(openai.BadRequestError, match="no file"):
        other.chat.completions.create(model="chat", messages=[user(part)])
    other.files.delete(theirs.id), gateway.client.files.delete(first.id)
    assert gateway.client.files.content(second.id).content == b"twice" * 20


def test_a_quota_refuses_and_frees(gateway):
    files, before = gateway.client_of("small").files, stored_parts(gateway.place)
    first = files.create(file=("a", b"a" * 12000), purpose="user_data")
    for size in (9000, 90_000):  # the second is refused before it is read
        with pytest.raises(openai.APIStatusError, match="quota of 20,480") as refusal:
            files.create(file=("b", b"b" * size), purpose="user_data")
        assert refusal.value.status_code == 413
    files.delete(first.id)
    files.delete(files.create(file=("b", b"b" * 19000), purpose="user_data").id)
    assert stored_parts(gateway.place) == before
    assert gateway.place.sql("SELECT used_bytes FROM tenants WHERE name = 'small'") == "0"


def test_both_clients_page_through_a_list(gateway):
    ids = [gateway.upload(b"%d" % n, purpose="evals").id for n in range(5)]
    assert [f.id for f in gateway.client.files.list(purpose="evals", limit=2, order="asc")] == ids
    files = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0).beta.files
    assert [file.id for file in files.list(limit=2)][:5] == ids[::-1]
    own = files.upload(file=("a.pdf", b"%PDF-"))
    assert (own.type, own.mime_type, own.size_bytes) == ("file", "application/pdf", 5)
    assert files.retrieve_metadata(own.id) == own
    assert files.download(own.id).read() == b"%PDF-"
    assert files.delete(own.id).type == "file_deleted"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        files.retrieve_metadata(own.id)
    assert refusal.value.body["type"] == "error"


@pytest.mark.parametrize(
    ("request_parts", "complaint"),
    [
        ({"json": {}}, "multipart"),
        ({"files": {"other": ("a", b"a")}}, "needs a file"),
        ({"files": {"file": ("a", b"a")}, "data": {"purpose": "x"}}, "purpose must be"),
        (
            {
                "files": {"file": ("a", b"a")},
                "data": {"purpose": "batch", "expires_after[seconds]": "9"},
            },
            "from 3600",
        ),
        (
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            "form",
        ),
    ],
)
def test_a_bad_upload_is_named(gateway, request_parts, complaint):
    assert complaint in error_of(gateway.http.post("/v1/files", **request_parts))["message"]


def test_text_that_a_database_would_refuse_is_no_failure(gateway):
    assert gateway.http.get("/v1/files/a%00b").status_code == 404
    assert gateway.http.get("/v1/files?after=%00").status_code == 200
    assert gateway.http.get("/v1/files?limit=0").status_code == 400
    assert gateway.http.get("/v1/batches/'%20OR%20'1").status_code == 404


def test_a_file_id_gives_the_prompt_of_the_file_itself(gateway):
    picture, clip = file_of(noise((90, 60), 31)), Video.noise((64, 64), 4, fps=2).file
    report = pdf("One", "Two", size=(120, 120))
    image, video, document = (
        gateway.upload(content, name).id
        for name, content in {"a.png": picture, "a.mp4": clip, "report.pdf": report}.items()
    )

    def spans(route, body):
        assert (reply := gateway.http.post(route, json=body)).is_success, reply.text
        start = gateway.decoder.starts[-1]
        return list(start.token_ids), [span.unit_key for span in start.spans]

    def chat(part):
        return spans(CHAT, {"messages": [user(part)]})

    def of_anthropic(kind, file_id):
        block = {"type": kind, "source": {"type": "file", "file_id": file_id}}
        return spans("/v1/messages", {"messages": [user(block)], "max_tokens": 9})

    def of_responses(kind, file_id):
        return spans("/v1/responses", {"input": [user({"type": kind, "file_id": file_id})]})

    # Stored files come first, so that the preprocessor has to ask for them.
    seen = [of_responses("input_image", image), of_anthropic("image", image)]
    assert seen == [chat(image_part(noise((90, 60), 31)))] * 2
    seen = [
        chat({"type": "file", "file": {"file_id": document}}),
        of_anthropic("document", document),
    ]
    assert [*seen, of_responses("input_file", document)] == [chat(file_part(report))] * 3
    assert chat({"type": "video_url", "video_url": {"file_id": video}})[1]
    text = gateway.upload(b"a,b\n1,2\n", "table.csv").id
    chat({"type": "file", "file": {"file_id": text}})
    assert "File: table.csv\na,b\n1,2\n" in gateway.decoder.prompt


def test_a_known_file_is_not_read_again(gateway):
    known, new = (gateway.upload(file_of(noise((70, 70), seed))).id for seed in (41, 42))

    def ask(file_id):
        part = {"type": "image_url", "image_url": {"file_id": file_id}}
        return gateway.http.post(CHAT, json={"messages": [user(part)]})

    assert ask(known).is_success
    gateway.place.objects.delete(list(stored_parts(gateway.place)))
    assert ask(known).is_success
    assert error_of(ask(new), 503)["code"] == "storage_unavailable"
    gateway.client.files.delete(known)
    assert error_of(ask(known))["code"] == "file_not_found"


@pytest.mark.slow
def test_memory_is_flat_up_to_the_largest_file(start, new_place, tmp_path):
    gateway, path = start(new_place()).wait_ready(), tmp_path / "large"
    process = psutil.Process(gateway.process.pid)

    def peak_after(size):
        with path.open("wb") as file:
            file.truncate(size)
        with path.open("rb") as file:
            uploaded = gateway.upload(file)
        with gateway.http.stream("GET", f"/v1/files/{uploaded.id}/content") as reply:
            assert sum(map(len, reply.iter_raw())) == size
        gateway.client.files.delete(uploaded.id)
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024

    small, large = peak_after(32 * MIB), peak_after(512 * MIB)
    print(f"peaks: {small >> 20} and {large >> 20} MiB")
    assert large - small < 32 * MIB
    with pytest.raises(openai.APIStatusError, match="--max-file-bytes"):
        peak_after(512 * MIB + 1)
