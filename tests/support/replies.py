"""Raw replies, checked against the official client's types."""

import json

from openai.types.chat import ChatCompletion, ChatCompletionChunk

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather now.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}, "metric": {"type": "boolean"}},
            "required": ["city", "metric"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    data = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert isinstance(error["code"], str)
    return error


def said(stack, **fields):
    """What each choice says, which must be the same streamed and not."""
    body = {"messages": HELLO} | fields
    response = stack.http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    whole = ChatCompletion.model_validate(response.json(), strict=True)
    expected = [
        {
            "reasoning": getattr(choice.message, "reasoning", ""),
            "content": choice.message.content or "",
            "calls": [
                [c.function.name, c.function.arguments] for c in choice.message.tool_calls or []
            ],
            "finish": choice.finish_reason,
        }
        for choice in whole.choices
    ]

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, done = events(stack.http.post(CHAT, json=body))
    joined = [{"reasoning": "", "content": "", "calls": [], "finish": None} for _ in expected]
    for chunk in chunks:
        assert chunk["usage"] is None
        (choice,) = ChatCompletionChunk.model_validate(chunk, strict=True).choices
        so_far, delta = joined[choice.index], choice.delta
        assert so_far["finish"] is None
        assert getattr(delta, "reasoning", "") == getattr(delta, "reasoning_content", "")
        so_far["reasoning"] += getattr(delta, "reasoning", "")
        so_far["content"] += delta.content or ""
        so_far["finish"] = choice.finish_reason
        for call in delta.tool_calls or []:
            is_new = call.index == len(so_far["calls"])
            assert [bool(x) for x in (call.id, call.type, call.function.name)] == [is_new] * 3
            so_far["calls"] += [[call.function.name, ""]] * is_new
            so_far["calls"][call.index][1] += call.function.arguments
    assert sorted(joined, key=str) == sorted(expected, key=str)
    assert (last["choices"], done) == ([], "[DONE]")
    for name in ("prompt_tokens", "completion_tokens", "completion_tokens_details"):
        assert last["usage"][name] == response.json()["usage"][name]
    return expected[0] if len(expected) == 1 else expected


def answer(content="", reasoning="", calls=(), finish="stop"):
    return {"reasoning": reasoning, "content": content, "calls": list(calls), "finish": finish}


def kimi_calls(*calls):
    written = (
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{arguments}"
        "<|tool_call_end|>"
        for number, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{''.join(written)}<|tool_calls_section_end|>"


def qwen_call(name, arguments):
    """As Qwen3-VL writes one."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'
