"""Prefill and decode on two engines. Each answer is checked against transformers'."""

import itertools
import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from chiasm.runtime.host.machine import free_port
from tests.support.parity import ask, assert_matches
from tests.support.photos import noise, photo, user
from tests.support.processes import Gateway, RedisServer, Serve, Service, wait_until
from tests.support.replies import CHAT

pytestmark = [pytest.mark.engine, pytest.mark.slow]

FAMILY = "qwen3-vl-moe"
MOST_LOCAL, TIMEOUT_S = 100, 8
UNITS, REMOTE = "chiasm_decoder_units_total", "chiasm_remote_prefills_total"
USAGE, TRANSFERS = "vllm:kv_cache_usage_perc", "vllm:nixl_bytes_transferred_count"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
seeds = itertools.count()


def long_prompt():
    return [noise((448, 320), next(seeds)), "Describe this. " * 12]


class Stack:
    def __init__(self, model, reference, running, traced):
        self.model, self.reference, start = model, reference, running.enter_context
        redis = start(RedisServer())
        engine = {"redis_url": redis.url, "max_model_len": 2048, "decoder_threads": 1} | traced
        engine |= {
            "transfer_timeout": TIMEOUT_S,
            "engine_args": "--max-num-seqs 4 --num-gpu-blocks-override 67",
        }
        self.prefiller, self.decoder = (
            start(Service("decoder", model, role=role, transfer_port=free_port(), **engine))
            for role in ("prefill", "decode")
        )
        encoder = start(Service("encoder", model, redis_url=redis.url, encoder_threads=1))
        preprocessor = Service(
            "preprocessor", model, redis_url=redis.url, encoder_peers=encoder.address
        )
        peers = {"prefiller_peers": self.prefiller.address, "decoder_peers": self.decoder.address}
        peers["preprocessor_peers"] = start(preprocessor).address
        self.gateway = start(
            Gateway(
                model, resizer="pillow", max_decoder_prefill_tokens=MOST_LOCAL, **peers, **traced
            )
        )
        self.parts = [encoder, preprocessor, self.decoder, self.prefiller, self.gateway]

    def mend(self):
        if self.prefiller.process.poll() is not None:
            self.prefiller.start()
        for part in self.parts:
            part.wait_ready()
        wait_until(lambda: self.gateway.metric("chiasm_peers", role="prefiller", state="ready"))
        return self

    def check(self, parts, history=(), **extra):
        reply = ask(self.gateway, parts, 6, history, **extra)
        assert_matches(reply, self.reference, parts, history=history)
        return reply

    @contextmanager
    def open_request(self, *parts, **fields):
        """Its client leaves at the end of the block."""
        body = json.dumps({"messages": [user(*parts)], "ignore_eos": True} | fields)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.gateway.port)) as client:
            client.sendall((head + body).encode())
            yield

    @contextmanager
    def crowded(self, count=4):
        """With four, the decoder's batch is full, and it reads no transfer until the block ends."""
        with self.open_request("Go.", max_tokens=2000, n=count):
            wait_until(lambda: self.decoder.metric("vllm:num_requests_running") == count)
            yield

    def wait_for_held_blocks(self, split):
        wait_until(lambda: split() == 1 and self.prefiller.metric(USAGE) > 0)


@pytest.fixture(scope="module")
def running_stack(tiny, reference, collector):
    with ExitStack() as running:
        yield Stack(
            tiny(FAMILY), reference(FAMILY), running, {"otlp_traces_endpoint": collector.url}
        )


@pytest.fixture
def stack(running_stack):
    return running_stack.mend()


def test_only_a_long_uncached_prompt_is_split_and_only_the_prefiller_gets_its_image(stack):
    parts = long_prompt()
    with (
        stack.gateway.growth(REMOTE, outcome="done") as split,
        stack.prefiller.growth(UNITS) as there,
        stack.decoder.growth(UNITS) as here,
    ):
        assert stack.check(parts).usage.prompt_tokens_details.cached_tokens == 0
        assert (split(), there(), here()) == (1, 1, 0)
        assert wait_until(lambda: stack.decoder.metric(TRANSFERS)) == 1
        stack.check(["Short."])
        later = stack.check(["And?"], [("user", *parts), ("assistant", "Yes.")])
        assert later.usage.prompt_tokens_details.cached_tokens > MOST_LOCAL
        assert (split(), there(), here()) == (1, 1, 0)
    wait_until(lambda: stack.prefiller.metric(USAGE) == 0, TIMEOUT_S)


def test_the_stage_is_timed_and_choices_share_one_transfer(stack, collector):
    body = {"messages": [user(*long_prompt())], "max_tokens": 3, "n": 3, "seed": 1}
    with stack.gateway.growth(REMOTE, outcome="done") as split:
        reply = stack.gateway.http.post(
            CHAT, json=body, headers={"traceparent": f"00-{TRACE}-{TRACE[:16]}-01"}
        )
        assert (len(reply.json()["choices"]), split()) == (3, 1)
    timings = dict(re.findall(r"([\w-]+);dur=([\d.]+)", reply.headers["server-timing"]))
    for stage in ("preprocess", "encode", "remote-prefill", "prefill"):
        assert float(timings[stage]) > 0 < float(timings[f"{stage}-work"])
    assert stack.gateway.metric("chiasm_stage_seconds_count", stage="remote-prefill")
    traced = {f"chiasm-{role}" for role in ("gateway", "prefiller", "decoder")}
    wait_until(lambda: collector.services[TRACE] == traced)


def test_an_idle_engine_keeps_its_cores_and_does_not_spin(stack):
    engine = stack.prefiller.descendants()
    assert {len(process.cpu_affinity()) for process in engine} == {len(os.sched_getaffinity(0))}

    def states():
        """A thread that spins is always runnable."""
        tasks = [path for p in engine for path in Path(f"/proc/{p.pid}/task").iterdir()]
        return [(task / "stat").read_text().rpartition(") ")[2][0] for task in tasks]

    wait_until(lambda: "R" not in states(), what="every thread to sleep")


def test_a_cancelled_requests_blocks_are_freed_before_their_lease_ends(stack):
    with stack.gateway.growth(REMOTE, outcome="done") as split, stack.crowded():
        with stack.open_request(*long_prompt()):
            stack.wait_for_held_blocks(split)
        wait_until(lambda: stack.prefiller.metric(USAGE) == 0)
    assert stack.prefiller.metric("vllm:nixl_num_kv_expired_reqs_total") == 0


def test_a_refused_request_never_reaches_the_prefiller(stack):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/absent"}}}
    with stack.prefiller.growth("vllm:prompt_tokens_total") as computed:
        body = {"messages": [user(*long_prompt())], "response_format": form}
        assert stack.gateway.http.post(CHAT, json=body).status_code == 400
        assert computed() == 0


@pytest.mark.parametrize("fault", ["late", "frozen", "killed"])
def test_the_decoder_computes_a_prompt_whose_blocks_it_cannot_read(stack, fault):
    with (
        ThreadPoolExecutor(1) as pool,
        stack.gateway.growth(REMOTE, outcome="done") as split,
        stack.decoder.growth(UNITS) as here,
        ExitStack() as faults,
    ):
        with stack.crowded():
            answer = pool.submit(stack.check, long_prompt())
            stack.wait_for_held_blocks(split)
            if fault == "late":
                wait_until(lambda: stack.prefiller.metric(USAGE) == 0)
            elif fault == "frozen":
                faults.enter_context(stack.prefiller.frozen())
            else:
                stack.prefiller.kill()
        answer.result()
        assert here() == 1
    wait_until(lambda: stack.decoder.metric(USAGE) == 0)


def test_a_preempted_request_reads_its_image_in_the_decoder(stack):
    parts = long_prompt()
    with (
        ThreadPoolExecutor(1) as pool,
        stack.decoder.growth("vllm:num_preemptions_total") as preemptions,
        stack.decoder.growth(UNITS) as here,
    ):
        with stack.crowded(3):
            answer = pool.submit(ask, stack.gateway, parts, 600)
            wait_until(lambda: preemptions() >= 2, 200)  # by then its blocks are others'
        assert_matches(answer.result(), stack.reference, parts)
        assert here() >= 1


def test_killing_the_prefiller_under_load_fails_no_request(stack):
    prompts = [long_prompt() for _ in range(40)]
    with ThreadPoolExecutor(6) as pool, stack.gateway.growth(REMOTE, outcome="done") as split:
        replies = pool.map(lambda parts: ask(stack.gateway, parts, 4), prompts)
        wait_until(lambda: split() >= 8)
        stack.prefiller.kill()
        for parts, reply in zip(prompts, list(replies), strict=True):
            assert_matches(reply, stack.reference, parts)
        assert split() < len(prompts)


def assert_serves_split(model, reference, parts, **options):
    with Serve(
        model, resizer="pillow", prefillers=1, max_model_len=2048, max_decoder_prefill_tokens=32
    ) as stack:
        wait_until(
            lambda: stack.wait_ready().metric("chiasm_peers", role="prefiller", state="ready")
        )
        reply = ask(stack, parts, 8, **({"mm_processor_kwargs": options} if options else {}))
        assert_matches(reply, reference, parts, **options)
        assert (
            stack.metric(UNITS, service="prefiller") > 0 == stack.metric(UNITS, service="decoder")
        )


@pytest.mark.large
def test_real_smolvlm(smolvlm, smolvlm_reference):
    parts = [photo("chelsea"), photo("rocket"), "What do these show?"]
    assert_serves_split(smolvlm, smolvlm_reference, parts, do_image_splitting=False)


@pytest.mark.large
def test_the_states_of_linear_attention(tiny, reference):
    assert_serves_split(tiny("qwen3.5-moe"), reference("qwen3.5-moe"), long_prompt())
