"""Hooks into vLLM that would fail silently. tests/decoder/test_hook_list.py lists all."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from chiasm.runtime.tenancy import LIVE_MEMORY_S
from tests.support.batches import once, results, submit
from tests.support.photos import user
from tests.support.processes import Gateway, wait_until
from tests.support.replies import CHAT, HELLO
from tests.system.staging.conftest import with_layouts

pytestmark = [pytest.mark.engine, with_layouts("one worker", "gpu runner")]


def test_the_engine_enforces_our_grammar(stack):
    """Requests name our backend, so without it the engine dies. It cannot take another."""
    body = {"messages": HELLO, "structured_outputs": {"choice": ["north", "south"]}}
    (choice,) = stack.gateway.http.post(CHAT, json=body).json()["choices"]
    assert choice["message"]["content"] in ("north", "south")
    assert choice["finish_reason"] == "stop"


def test_a_tenants_request_passes_anothers_queue(stack, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("tenants: [{name: small, keys: [small]}]")
    options, finished = {"decoder_peers": stack.decoder.address, "api_key": "flood"}, []
    with Gateway(stack.model, tenants=file, **options) as front, ThreadPoolExecutor(6) as pool:
        front.wait_for_decoders()

        def ask(key, tokens, length):
            body = {"prompt": tokens, "max_tokens": length, "ignore_eos": True}
            reply = front.http.post("/v1/completions", json=body, headers={"x-api-key": key})
            finished.append(key)
            return reply.status_code

        # No two of these fit the KV cache together, so five wait.
        length = stack.layout.long_answer_tokens // 5
        floods = [pool.submit(ask, "flood", [70 + n] * 650, length) for n in range(6)]
        wait_until(lambda: stack.decoder.metric("vllm:num_requests_waiting") >= 4)
        assert ask("small", [65], 1) == 200
        assert [flood.result() for flood in floods] == [200] * 6
    assert finished.index("small") <= 3


@pytest.mark.slow
@pytest.mark.parametrize("full", ["batch", "KV cache"])
def test_a_tenant_below_its_share_pauses_one_of_anothers_answers(stack, tmp_path, full):
    (file := tmp_path / "tenants.yaml").write_text("tenants: [{name: small, keys: [none]}]")
    # Two of the long prompts leave 10 of the cache's 34 blocks, and the question needs 11.
    count, words = (8, "") if full == "batch" else (2, "one two " * 175)
    length, question = stack.layout.long_answer_tokens // 5, [*stack.images(1), "a b " * 132]
    with (
        stack.another_gateway(stack.preprocessor, tenants=file, api_key="flood") as front,
        ThreadPoolExecutor(count) as pool,
        stack.decoder.growth("vllm:num_preemptions_total") as preemptions,
    ):
        client = front.wait_ready().client.with_options(api_key="flood")
        flood = SimpleNamespace(model=front.model, client=client)
        flood.chat = partial(Gateway.chat, flood)
        prompts = [[f"{number} {words}"] for number in range(count)]
        question = question if full == "KV cache" else question[:1]
        stack.ask([question[0], "Warm."], 1, gateway=front)
        floods = [pool.submit(stack.ask, parts, length, flood) for parts in prompts]
        wait_until(lambda: stack.decoder.metric("vllm:num_requests_running") == count)
        reply = stack.ask(question, 1, gateway=front)
        assert not any(answer.done() for answer in floods)
        assert preemptions() > 0
        for parts, answer in zip(prompts, floods, strict=True):
            stack.check(answer.result(), parts)
    stack.check(reply, question)


@pytest.mark.slow
def test_live_requests_take_every_place_from_a_batch(stack, tmp_path):
    """A tenant's live requests would wait for its own earlier ones, and do not for its batch."""
    length = stack.layout.long_answer_tokens // 5
    body = {"max_tokens": length, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    prompts = [[f"Line {n}"] for n in range(8)]
    lines = [
        json.dumps({"custom_id": str(n), "body": body | {"messages": [user(*parts)]}})
        for n, parts in enumerate(prompts)
    ]
    with (
        stack.another_gateway(stack.preprocessor, data_dir=tmp_path) as front,
        stack.decoder.growth("vllm:num_preemptions_total") as preemptions,
    ):
        time.sleep(LIVE_MEMORY_S)  # until then, earlier tests' requests keep a batch to a few lines
        batch = submit(front.wait_ready(), lines)
        wait_until(lambda: stack.decoder.metric("vllm:num_requests_running") == 8)
        stack.check(stack.ask(["Now."], 1, gateway=front), ["Now."])
        assert preemptions() > 0
        assert stack.decoder.metric("vllm:num_requests_running") >= 7
        good, _ = results(front, once(front, batch, timeout_s=300))
    for n, parts in enumerate(prompts):
        alone = stack.ask(parts, length).choices[0].token_ids
        assert good[str(n)]["response"]["body"]["choices"][0]["token_ids"] == alone


def test_the_lines_that_an_operator_needs_get_through(stack):
    from chiasm.decoder.plugin.reports import LOGGERS, PROGRESS_LOGGER

    assert "KV cache size" in stack.decoder.log
    assert "GiB of weights" in stack.decoder.log
    assert [name for name in LOGGERS if not find_spec(name)] == [PROGRESS_LOGGER]


def test_the_engine_is_a_fork_of_its_decoder(stack):
    forked_without_exec = 0x40  # among the kernel's flags of a process; see `man proc_pid_stat`
    (engine,) = [child for child in stack.decoder.descendants() if "EngineCor" in child.name()]
    flags = Path(f"/proc/{engine.pid}/stat").read_text().rpartition(")")[2].split()[6]
    assert int(flags) & forked_without_exec
