"""Keys, limits under a memory cap, and fuzzing."""

import copy
import random
import resource
import struct
import zlib

import psutil
import pytest
from PIL import Image

from tests.support.clips import Video
from tests.support.photos import data_url, file_of, image_part, noise, photo, user
from tests.support.processes import run_chiasm
from tests.support.replies import CHAT, HELLO, WEATHER, error_of, kimi_calls
from tests.support.scripted import scripted_stack

MIB = 2**20
KEY = {"authorization": "Bearer second-secret"}
ORIGIN = "https://app.example.com"


@pytest.fixture(scope="module")
def guarded(tiny):
    """With keys, and with each process allowed only 400 MiB beyond what it has when warm."""
    gateway = {"api_key": "first-secret,second-secret", "allowed_origins": ORIGIN}
    gateway |= {"max_body_bytes": "32MiB"}
    preprocessor = {"max_image_bytes": "16MiB"}
    with scripted_stack(tiny("kimi-k2.5"), gateway=gateway, preprocessor=preprocessor) as stack:
        stack.http.headers.update(KEY)
        assert ask(stack, noise((900, 900))).status_code == 200
        pids = [stack.process.pid, stack.preprocessor.process.pid]
        for process in [*map(psutil.Process, pids), *stack.preprocessor.descendants()]:
            cap = process.memory_info().data + 400 * MIB
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        yield stack
        assert ask(stack, noise((56, 56), 1)).status_code == 200
        assert stack.preprocessor.metric("chiasm_decode_worker_deaths_total") == 0


def ask(stack, *parts):
    return stack.http.post(CHAT, json={"messages": [user(*parts)]})


def png_claiming(width, height):
    file = bytearray(file_of(Image.new("1", (8, 8))))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize(
    "route", [CHAT, "/v1/responses", "/v1/completions", "/tokenize", "/v1/models"]
)
def test_work_needs_a_key(guarded, route):
    method = "GET" if route == "/v1/models" else "POST"
    for header in ("", "Bearer", "Bearer second-secre", "Basic second-secret", "Bearer é".encode()):
        response = guarded.http.request(method, route, json={}, headers={"authorization": header})
        assert error_of(response, 401)["code"] == "invalid_api_key"
    for key in ("Bearer first-secret", "bearer second-secret"):
        response = guarded.http.request(method, route, json={}, headers={"authorization": key})
        assert response.status_code in (200, 400)


def test_probes_and_preflights_need_no_key(guarded):
    for route in ("/health", "/ready", "/metrics"):
        assert guarded.http.get(route, headers={"authorization": ""}).status_code == 200
    preflight = {"access-control-request-method": "POST", "authorization": ""}
    allowed = guarded.http.options(CHAT, headers=preflight | {"origin": ORIGIN})
    assert allowed.headers["access-control-allow-origin"] == ORIGIN
    other = guarded.http.options(CHAT, headers=preflight | {"origin": "https://other.example.com"})
    assert "access-control-allow-origin" not in other.headers


def test_an_empty_key_does_not_open_the_server():
    assert "is set, but empty" in run_chiasm("gateway", "--api-key", "").stderr


def test_input_past_a_limit_is_refused_before_any_decoding(guarded):
    http, tiny_image = guarded.http, image_part(noise((2, 2)))
    endless = (b" " * MIB for _ in range(600))
    with guarded.preprocessor.growth("chiasm_decoded_media_total") as decoded:
        for response, status, limit in [
            (http.post(CHAT, content=b" " * 33 * MIB), 413, "33,554,432 bytes"),
            (http.post(CHAT, content=endless), 413, "33,554,432 bytes"),
            (http.post(CHAT, content=b'{"a":[' + b"[]," * 10_000_000 + b"0]}"), 413, "1,000,000"),
            (ask(guarded, image_part(bytes(17 * MIB))), 413, "16,777,216 bytes"),
            (ask(guarded, image_part(png_claiming(60_000, 60_000))), 400, "100,000,000 pixels"),
            (ask(guarded, image_part(png_claiming(90_000_000, 1))), 400, "65,535 on a side"),
            (ask(guarded, *[tiny_image] * 257), 400, "limit is 256"),
            (ask(guarded, *[image_part(png_claiming(9000, 9000))] * 3), 400, "8192 tokens"),
            (ask(guarded, "word " * 6_000_000), 400, "8192 tokens"),
        ]:
            assert limit in error_of(response, status)["message"]
        assert decoded() == 0
    assert ask(guarded, *[tiny_image] * 256).status_code == 200


def test_prompts_images_and_keys_stay_out_of_errors_and_logs(guarded):
    secret = "CONFIDENTIAL"
    url = data_url(secret.encode() * 300_000)
    bad_schema = {"type": "json_schema", "json_schema": {"schema": {"type": secret}}}
    responses = [
        ask(guarded, secret, image_part(url)),
        ask(guarded, image_part(f"{url[:99]}!{secret}")),
        ask(guarded, image_part(f"http://127.0.0.1:{guarded.port}/{secret}?signature={secret}")),
        ask(guarded, image_part(secret)),
        ask(guarded, {"type": secret, "text": secret}),
        ask(guarded, secret * 9000),
        guarded.http.post(CHAT, json={"messages": [{"role": secret, "content": secret}]}),
        guarded.http.post(CHAT, json={"messages": HELLO, "response_format": bad_schema}),
        guarded.http.post(CHAT, content=f'{{"messages": {secret}'),
        guarded.http.post(CHAT, json={}, headers={"authorization": f"Bearer {secret}"}),
    ]
    assert {response.status_code for response in responses} == {400, 401}
    assert ask(guarded, secret).status_code == 200
    logs = [service.log for service in (guarded, guarded.preprocessor, guarded.encoder)]
    for text in [*logs, *(response.text for response in responses)]:
        assert not any(word in text for word in (secret, url[30:60], "-secret"))


ODD_VALUES = [
    *[None, True, False, 0, -1, 2**31, 2**64, -(2**70), 1e308, 1e-320, 0.5],
    *["", " ", "\0", "<|media_pad|>", "x" * 3000, "data:,", "http://", "http://[", "#", "auto"],
    *[
        [],
        [[]],
        [None],
        [0],
        [""],
        [{}],
        {},
        {"": None},
        {"type": []},
        {"$ref": 5},
        {"type": "text"},
    ],
]


def mutated(body, chance):
    body = copy.deepcopy(body)
    for _ in range(chance.randint(1, 2)):
        places = []

        def collect(node):
            for key in list(node) if isinstance(node, dict) else range(len(node)):
                places.append((node, key))  # noqa: B023
                if isinstance(node[key], dict | list):
                    collect(node[key])

        collect(body)
        (node, key), (other, other_key) = chance.choice(places), chance.choice(places)
        node[key] = copy.deepcopy(
            chance.choice([chance.choice(ODD_VALUES)] * 3 + [other[other_key]])
        )
        if chance.random() < 0.15:
            del node[key]
    return body


@pytest.mark.slow
def test_fuzzed_requests_get_no_5xx(guarded):
    guarded.decoder.says(f"hm</think>ok{kimi_calls(('get_weather', '{}'))}", group=50)
    url, schema = data_url(noise((20, 20))), WEATHER["function"]["parameters"]
    call = {"id": "a", "function": {"name": "get_weather", "arguments": "{}"}}
    shared = {"temperature": 1, "top_p": 1, "top_k": 1, "seed": 1, "stream": True, "stop": ["x"]}
    shared |= {"logit_bias": {"1": 1}, "stop_token_ids": [1], "cache_salt": "s", "max_tokens": 40}
    chat = shared | {
        "messages": [
            user("Hi", image_part(url, "low")) | {"name": "n"},
            {"role": "assistant", "reasoning": "r", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "rain"},
        ],
        "tools": [WEATHER],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "chat_template_kwargs": {"thinking": True, "tools_ts_str": ""},
        "mm_processor_kwargs": {"in_patch_limit": 64, "fps": 1},
        "stream_options": {"include_usage": True},
    }
    responses = shared | {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": url}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
            {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "rain"},
        ],
        "tools": [{"type": "function", **WEATHER["function"]}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"name": "get_weather"}],
        },
        "text": {"format": {"type": "json_schema", "schema": schema}},
        "reasoning": {"effort": "low"},
    }
    completion = shared | {"prompt": ["a", [1, 2]], "logprobs": 2, "n": 2}
    completion |= {"structured_outputs": {"choice": ["a"]}}
    chance, statuses = random.Random(0), set()
    for route, body, count in [
        (CHAT, chat, 900),
        ("/v1/responses", responses, 500),
        ("/v1/completions", completion, 200),
        ("/tokenize", chat, 100),
    ]:
        assert guarded.http.post(route, json=body).status_code == 200
        for variant in (mutated(body, chance) for _ in range(count)):
            response = guarded.http.post(route, json=variant)
            assert response.status_code < 500 and '"server_error"' not in response.text, variant  # noqa: PT018
            statuses.add(response.status_code)
    assert {200, 400} <= statuses


@pytest.mark.slow
def test_damaged_files_get_no_5xx_and_kill_no_worker(guarded):
    cat, chance, statuses = photo("chelsea", (60, 40)), random.Random(0), set()
    formats = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF"]
    files = [("image_url", file_of(cat, format)) for format in formats]
    files += [
        ("video_url", Video.noise((48, 32), 6, 2, format=f).file) for f in ("mp4", "matroska")
    ]
    for kind, file in files * 50:
        damaged = bytearray(file)
        for _ in range(chance.randint(1, 6)):
            # Headers are where damage is most interesting.
            reach = chance.choice([40, 400, len(file)])
            damaged[chance.randrange(min(reach, len(file)))] = chance.choice(
                [0, 255, chance.randrange(256)]
            )
        del damaged[chance.choice([len(file), len(file), chance.randrange(len(file))]) :]
        response = ask(
            guarded, {"type": kind, kind: {"url": data_url(bytes(damaged)), "detail": "low"}}
        )
        assert response.status_code in (200, 400), response.text
        statuses.add(response.status_code)
    assert statuses == {200, 400}
    assert guarded.preprocessor.metric("chiasm_decode_worker_deaths_total") == 0
