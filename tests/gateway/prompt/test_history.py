"""Histories that are shortened: what stays, and what that costs the prefix cache."""

from itertools import takewhile

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm.gateway.prompt.conversation import Turn
from chiasm.gateway.prompt.history import CLEARED, Sizes, truncated
from chiasm.gateway.result import ToolCall
from tests.support.photos import data_url, file_of, image_part, noise, user
from tests.support.replies import CHAT, error_of, events
from tests.support.scripted import scripted_stack

CONTEXT, ROWS = 12288, 576  # so about 18 screenshots fit
CLEAR = "clear_tool_uses_20250919"
BETA = {"betas": ["context-management-2025-06-27"], "max_tokens": 64}


@pytest.fixture(scope="module")
def running(tiny):
    with scripted_stack(tiny("qwen3.5"), log_level="info", max_model_len=CONTEXT) as stack:
        stack.messages = anthropic.Anthropic(base_url=stack.url, api_key="-").beta.messages
        yield stack


@pytest.fixture
def agent(running):
    running.decoder.says("ok")
    return running


def screen(number):
    return noise((512, 512), 0).resize((768, 768), box=(number, 0, number + 4, 4))


@pytest.fixture(scope="module")
def screens():
    return [data_url(file_of(screen(number), "JPEG")) for number in range(100)]


def remark(number):
    return "Clicking." + " Hm." * (number * 7 % 5)


def chat_history(urls):
    messages = [{"role": "system", "content": "Be careful."}, user("Book a flight.")]
    for number, url in enumerate(urls):
        call = {"id": f"c{number}", "function": {"name": "click", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": remark(number), "tool_calls": [call]})
        shot = {"type": "image_url", "image_url": {"url": url}}
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": [shot]})
    return messages


def anthropic_history(urls, names=("click",)):
    messages = [{"role": "user", "content": "Book a flight."}]
    for number, url in enumerate(urls):
        use = {"type": "tool_use", "id": f"c{number}", "name": names[number % len(names)]}
        messages.append({"role": "assistant", "content": [use | {"input": {"at": f"x{number}"}}]})
        shot = {"type": "image", "source": {"type": "url", "url": url}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": [shot]}
        messages.append({"role": "user", "content": [result]})
    return messages


def images_prefilled(starts):
    """Those that lie beyond what each prompt shares with the one before it."""
    count, before = 0, []
    for start in starts:
        prompt = list(start.token_ids)
        for span in start.spans:
            prompt[span.offset] = hash(span.unit_key)
        alike = takewhile(bool, map(int.__eq__, before, prompt))
        shared, before = sum(alike), prompt
        count += sum(span.offset >= shared for span in start.spans)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("how", ["truncation", "by tokens", "by uses"])
def test_100_turns_keep_three_screenshots_and_prefill_few(agent, screens, how):
    trigger = {"type": "tool_uses", "value": 3} if how == "by uses" else {}
    for turn in range(1, 101):
        if how == "truncation":
            agent.chat(*chat_history(screens[:turn]), extra={"truncation": "auto"})
        else:
            edits = {"edits": [{"type": CLEAR, "trigger": trigger}]}
            messages = anthropic_history(screens[:turn])
            agent.messages.create(
                model=agent.model, messages=messages, context_management=edits, **BETA
            )
        assert "Book a flight." in agent.decoder.prompt
    starts = agent.decoder.starts
    own = [start.spans[-1].unit_key for start in starts]
    assert len(set(own)) == 100
    for turn, start in enumerate(starts[2:], 3):
        assert [span.unit_key for span in start.spans[-3:]] == own[turn - 3 : turn]
    print(f"{images_prefilled(starts) / 100} images prefilled a turn")
    assert images_prefilled(starts) <= 140


def test_only_a_client_that_asks_is_cut_and_dropped_media_is_never_opened(agent, screens):
    body = {"messages": chat_history(screens[:25]), "max_tokens": 16}
    assert error_of(agent.http.post(CHAT, json=body))["code"] == "context_length_exceeded"
    assert agent.http.post(CHAT, json=body | {"truncation": "auto"}).is_success
    expected, num_kept = agent.decoder.prompt, len(agent.decoder.starts[-1].spans)
    body["messages"] = chat_history(["data:,junk"] * (25 - num_kept) + screens[25 - num_kept : 25])
    reply = agent.http.post(CHAT, json=body | {"truncation": "auto"})
    assert reply.headers["x-chiasm-dropped-turns"] == str(2 * (25 - num_kept))
    assert agent.decoder.prompt == expected
    assert "Be careful." in expected
    counted = agent.http.post("/tokenize", json=body | {"truncation": "auto"}).json()["count"]
    assert counted == reply.json()["usage"]["prompt_tokens"]


def test_a_history_that_fits_to_the_token_stays_whole(agent):
    messages = [user(f"Question {n}") | {"role": ("user", "assistant")[n % 2]} for n in range(61)]
    count = agent.http.post("/tokenize", json={"messages": messages}).json()["count"]
    for spare, is_whole in ((0, True), (1, False)):
        limit = CONTEXT - count + spare
        response = agent.client.responses.create(
            model=agent.model, input=messages, truncation="auto", max_output_tokens=limit
        )
        assert response.truncation == "auto"
        assert (response.usage.input_tokens == count) == is_whole
        assert "Question 60" in agent.decoder.prompt


def test_older_images_that_are_larger_than_the_latest_still_end_in_a_fit(agent):
    messages = []
    for seed, side in enumerate([2048] * 3 + [256] * 3):
        messages += [
            user(image_part(noise((side, side), seed))),
            {"role": "assistant", "content": "A"},
        ]
    assert agent.chat(*messages[:-1], extra={"truncation": "auto"}).usage.prompt_tokens < CONTEXT
    assert len(agent.decoder.starts[-1].spans) >= 3


def test_cleared_results_are_reported_as_anthropics_client_expects(agent, screens):
    edit = {"type": CLEAR, "trigger": {"type": "tool_uses", "value": 5}, "clear_tool_inputs": True}
    edit |= {"keep": {"type": "tool_uses", "value": 1}, "exclude_tools": ["note"]}
    urls = ["data:,junk", screens[0], "data:,junk", *screens[1:4]]
    fields = {"model": agent.model, "messages": anthropic_history(urls, ("click", "note"))}
    fields["context_management"] = {"edits": [edit]}
    reply = agent.messages.create(**fields, **BETA)
    (applied,) = reply.context_management.applied_edits
    assert (applied.type, applied.cleared_tool_uses) == (CLEAR, 2)
    assert agent.decoder.prompt.count(CLEARED) == 2
    assert [n for n in range(6) if f"x{n}" in agent.decoder.prompt] == [1, 3, 4, 5]
    with agent.messages.stream(**fields, **BETA) as stream:
        assert stream.get_final_message().context_management == reply.context_management
    counted = agent.messages.count_tokens(**fields)
    assert counted.input_tokens == reply.usage.input_tokens
    whole = anthropic_history(screens[:6], ("click", "note"))
    original = agent.messages.count_tokens(model=agent.model, messages=whole).input_tokens
    assert counted.context_management.original_input_tokens == pytest.approx(original, rel=0.05)

    edit["clear_at_least"] = {"type": "input_tokens", "value": 3 * ROWS}
    reply = agent.messages.create(**fields | {"messages": whole}, **BETA)
    assert reply.context_management.applied_edits == []


def test_thinking_is_cleared_and_an_unknown_edit_refused(agent):
    thought = [
        {"type": "thinking", "thinking": "Hm.", "signature": "-"},
        {"type": "text", "text": "B"},
    ]
    messages = [user("A"), {"role": "assistant", "content": thought}] * 3 + [user("C")]

    def ask(**edit):
        body = {"messages": messages, "context_management": {"edits": [edit]}, "stream": True}
        return agent.http.post("/v1/messages", json=body)

    for keep, counts in (("all", []), ({"type": "thinking_turns", "value": 2}, [1]), (None, [2])):
        applied = events(ask(type="clear_thinking_20251015", keep=keep))[-2]["context_management"]
        assert [edit["cleared_thinking_turns"] for edit in applied["applied_edits"]] == counts
    assert error_of(ask(type="compact_20260112"))["param"] == "context_management.edits[0].type"


@given(
    st.lists(st.tuples(st.sampled_from("utcs"), st.integers(0, 90)), max_size=40),
    st.integers(0, 900),
)
def test_a_cut_keeps_instructions_and_the_last_turn_and_parts_no_call_from_its_result(steps, room):
    turns = [Turn("system", ["Orders"]), Turn("user", ["Task"])]
    for number, (kind, size) in enumerate(steps):
        call, text = Turn("assistant", [], tool_calls=[ToolCall(0, "", str(number))]), ["a" * size]
        result = Turn("tool", text, tool_call_id=str(number))
        turns += {
            "u": [Turn("assistant", text), Turn("user", text)],
            "t": [call, result],
            "c": [call, Turn("user", text), result],
            "s": [call, Turn("system", text), result],
        }[kind]
    kept = truncated(turns, Sizes(len), room, 99)
    assert [t for t in kept if t.role == "system"] == [t for t in turns if t.role == "system"]
    assert kept[-1] == turns[-1]
    assert next(turn.role for turn in kept if turn.role != "system") == "user"
    calls = [call.id for turn in kept for call in turn.tool_calls]
    assert calls == [turn.tool_call_id for turn in kept if turn.role == "tool"]
