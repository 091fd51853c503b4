"""Anthropic's client, agent libraries and batches, against real weights."""

import base64
import json

import anthropic
import pytest

from tests.support.agents import LIBRARIES, openai_agents
from tests.support.photos import file_of, photo
from tests.support.processes import CHIASM, Process, run_chiasm, wait_until
from tests.support.replies import CHAT

pytestmark = pytest.mark.engine


def test_anthropics_client_sees_a_photo_and_the_cache(stack):
    client = anthropic.Anthropic(base_url=stack.url, api_key="none", max_retries=0)
    data = base64.b64encode(file_of(photo("chelsea"))).decode()
    source = {"type": "base64", "media_type": "image/png", "data": data}
    content = [
        {"type": "image", "source": source, "detail": "low"},
        {"type": "text", "text": "What animal is this?"},
    ]
    fields = {"model": stack.model, "messages": [{"role": "user", "content": content}]}
    greedy = {"extra_body": {"temperature": 0}}
    first = client.messages.create(**fields, **greedy, max_tokens=8)
    with client.messages.stream(**fields, **greedy, max_tokens=8) as stream:
        second = stream.get_final_message()
    assert "cat" in first.content[0].text == second.content[0].text
    cached, rest = second.usage.cache_read_input_tokens, second.usage.input_tokens
    assert cached >= 64
    assert cached + rest == client.messages.count_tokens(**fields).input_tokens

    animal = {"properties": {"animal": {"enum": ["dog", "cat"]}}, "required": ["animal"]}
    tool = {"name": "note", "input_schema": {"type": "object", **animal}}
    choice = {"type": "tool", "name": "note"}
    reply = client.messages.create(
        **fields, **greedy, max_tokens=60, tools=[tool], tool_choice=choice
    )
    assert (reply.stop_reason, reply.content[0].input["animal"] in ("dog", "cat")) == (
        "tool_use",
        True,
    )


@pytest.mark.parametrize("loop", LIBRARIES)
async def test_agents_finish_on_their_default_tool_choice(stack, loop):
    """Whether so small a model makes a call is up to it."""
    _, answer = await loop(stack, temperature=0, max_tokens=200, extra_body={"stop": "."})
    assert answer


async def test_a_forced_call_is_followed_by_a_free_turn(stack):
    settings = {"tool_choice": "required", "parallel_tool_calls": False}
    asked, answer = await openai_agents(stack, temperature=0, max_tokens=60, **settings)
    assert asked
    assert answer


@pytest.mark.slow
def test_a_killed_batch_of_50_photos_resumes_to_50_answers(tiny_stack, tmp_path):
    stack, cat, lines = tiny_stack("smolvlm"), photo("chelsea"), []
    for number in range(50):
        cat.crop((number, 0, 300, 300)).save(tmp_path / f"{number}.jpg")
        picture = {"type": "image_url", "image_url": {"url": f"{number}.jpg", "detail": "low"}}
        messages = [{"role": "user", "content": [picture, {"type": "text", "text": "What?"}]}]
        body = {"messages": messages, "max_tokens": 8}
        lines.append(json.dumps({"custom_id": str(number), "url": CHAT, "body": body}))
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    target = tmp_path / "out.jsonl"
    command = ["run-batch", "-i", str(source), "-o", str(target), "--url", stack.url]
    with Process([CHIASM, *command, "--concurrency", "4"]):
        wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") >= 10, 120)
    before = target.read_bytes().split(b"\n")[:-1]
    assert len(before) < 50
    run_chiasm(*command, check=True)
    after = target.read_bytes().splitlines()
    assert after[: len(before)] == before
    results = list(map(json.loads, after))
    assert sorted(int(result["custom_id"]) for result in results) == list(range(50))
    assert {result["response"]["status_code"] for result in results} == {200}
