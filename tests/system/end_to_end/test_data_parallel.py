"""Several engines in one decoder, which share a model's experts: on one node, and on two."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from chiasm.runtime.host.machine import free_port
from tests.support.engines import OWN_MACHINE
from tests.support.parity import ask, assert_matches
from tests.support.photos import noise
from tests.support.processes import Gateway, Serve, Service, wait_until

pytestmark = [pytest.mark.engine, pytest.mark.slow]

FAMILY = "qwen3-vl-moe"
OPTIONS = {"data_parallel_size": 2, "max_model_len": 1024, "decoder_threads": 1}
OPTIONS |= {"enable_expert_parallel": True}
ANSWERED = "vllm:request_success_total"


def assert_conversations_return(gateway, reference):
    """With twelve, the chance that all begin on one rank is 1 in 2,048; the keys are fixed."""
    openings = [
        [f"Picture {seed}:", noise((224, 224), seed), "one two " * 20] for seed in range(12)
    ]
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda parts: ask(gateway, parts, 4), openings))
    for parts, reply in zip(openings, replies, strict=True):
        assert_matches(reply, reference, parts)
        history = [("user", *parts), ("assistant", "Yes.")]
        later = ask(gateway, ["And?"], 4, history)
        assert_matches(later, reference, ["And?"], history=history)
        assert later.usage.prompt_tokens_details.cached_tokens >= 64


def test_two_ranks_on_one_node(tiny, reference):
    with Serve(tiny(FAMILY), resizer="pillow", **OPTIONS) as stack:
        assert_conversations_return(stack.wait_ready(), reference(FAMILY))
        assert all(stack.metric(ANSWERED, engine=rank) for rank in "01")


def test_a_rank_on_each_of_two_nodes_of_which_one_starts_late(tiny, reference, redis):
    model, master = tiny(FAMILY), f"--master-addr 127.0.0.1 --master-port {free_port()}"
    flags = f"--nnodes 2 {master} --data-parallel-rpc-port {free_port()} --node-rank"
    with ExitStack() as running:

        def start(role, **options):
            return running.enter_context(Service(role, model, redis_url=redis.url, **options))

        first = start("decoder", engine_args=f"{flags} 0", **OPTIONS)
        encoder = start("encoder")
        wait_until(lambda: "waiting for the other nodes" in first.log, 120)
        assert "starting vLLM" not in first.log
        second = start("decoder", engine_args=f"{flags} 1", prefix=OWN_MACHINE, **OPTIONS)
        preprocessor = start("preprocessor", encoder_peers=encoder.address)
        peers = ",".join(node.wait_ready().address for node in (first, second))
        gateway = running.enter_context(
            Gateway(
                model,
                resizer="pillow",
                preprocessor_peers=preprocessor.address,
                decoder_peers=peers,
            )
        )
        gateway.wait_ready().wait_for_decoders(2)
        assert_conversations_return(gateway, reference(FAMILY))
        assert all(node.metric(ANSWERED) for node in (first, second))

        # The first node is told to stop while only the second has a request.
        def long_answer():
            options = {"max_tokens": 300, "extra": {"ignore_eos": True}}
            return alone.chat({"role": "user", "content": "Go."}, **options)

        alone = running.enter_context(
            Gateway(
                model,
                resizer="pillow",
                preprocessor_peers=preprocessor.address,
                decoder_peers=second.address,
            )
        ).wait_ready()
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(long_answer)
            wait_until(lambda: second.metric("vllm:num_requests_running"))
            first.process.terminate()
            assert answer.result().usage.completion_tokens == 300
        assert first.process.wait(60) == 0


@pytest.mark.large
def test_a_restart_finds_its_compile_cache_and_the_log_tells_of_the_start(tiny):
    logs = []
    for _ in range(2):
        with Serve(tiny("smolvlm"), resizer="pillow", max_model_len=1024) as stack:
            logs.append(stack.wait_ready().log)
    first, second = (re.findall(r"compile key is (\w+)", log) for log in logs)
    assert first == second != []
    for words in ("KV cache size", "GiB of weights", "Loading weights took"):
        assert words in logs[0]
