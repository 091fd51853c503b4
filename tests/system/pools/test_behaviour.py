"""What a healthy pool does."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.parity import ask, assert_matches
from tests.support.photos import noise, user
from tests.support.processes import wait_until
from tests.support.replies import CHAT, HELLO
from tests.system.pools.conftest import total

pytestmark = [pytest.mark.engine, pytest.mark.slow]

ENCODED = "chiasm_encoded_units_total"
SEVEN_TILES = {"mm_processor_kwargs": {"size": {"longest_edge": 1152}}}  # 3 x 2, and the overview


def each(services, name, **labels):
    return np.array([service.metric(name, **labels) for service in services])


def test_every_service_has_health_and_reflection(cluster):
    services = [cluster.preprocessors[0], cluster.encoders[0], cluster.decoders[0]]
    for service, name in zip(services, ["Preprocessor", "Encoder", "Decoder"], strict=True):
        contract = f"chiasm.v1.{name}Service"
        assert {service.health(asked) for asked in ("", "liveness", contract)} == {"SERVING"}
        with grpc.insecure_channel(service.address) as channel:
            assert contract in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_32_simultaneous_requests_encode_each_unit_once(cluster):
    message = user(noise((640, 400), 100), "What?")
    encoded, decoded = (
        each(cluster.encoders, ENCODED),
        each(cluster.preprocessors, "chiasm_decoded_media_total"),
    )
    with ThreadPoolExecutor(32) as pool:
        ask_once = lambda _: cluster.gateway.chat(message, max_tokens=2, extra=SEVEN_TILES)  # noqa: E731
        replies = list(pool.map(ask_once, range(32)))
    assert len({tuple(reply.choices[0].token_ids) for reply in replies}) == 1
    assert (each(cluster.encoders, ENCODED) - encoded).sum() == 7
    assert (each(cluster.preprocessors, "chiasm_decoded_media_total") > decoded).all()


def test_a_changed_corner_re_encodes_that_tile_and_the_overview(cluster):
    screenshot = noise((1920, 1080), 101)
    cluster.gateway.chat(user(screenshot), max_tokens=1, extra=SEVEN_TILES)
    before = total(cluster.encoders, ENCODED)
    screenshot.paste("red", (1800, 1000, 1920, 1080))
    cluster.gateway.chat(user(screenshot), max_tokens=1, extra=SEVEN_TILES)
    assert total(cluster.encoders, ENCODED) - before == 2


def test_a_conversation_returns_to_its_decoder_and_others_spread(cluster):
    calls = each(cluster.decoders, "vllm:prompt_tokens_total")
    for number in range(24):
        turns = [user(f"Conversation {number}: " + "one two " * 20)]
        cluster.gateway.chat(*turns, max_tokens=1)
        turns += [{"role": "assistant", "content": "Yes."}, user("Go on.")]
        assert cluster.gateway.chat(*turns, max_tokens=1).usage.prompt_tokens_details.cached_tokens
    assert (each(cluster.decoders, "vllm:prompt_tokens_total") > calls).all()


def test_preemption_after_a_prefix_hit_changes_no_answer(cluster, reference):
    requests = [[noise((99, 99), 200 + seed), "one two " * 10] for seed in range(16)]
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}

    def ask_twice(parts):
        ask(cluster.gateway, parts, max_tokens=1, **options)
        return ask(cluster.gateway, parts, max_tokens=250, **options)

    before = total(cluster.decoders, "vllm:num_preemptions_total")
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(ask_twice, requests))
    assert total(cluster.decoders, "vllm:num_preemptions_total") > before
    assert sum(reply.usage.prompt_tokens_details.cached_tokens > 81 for reply in replies) >= 4
    for parts, reply in zip(requests, replies, strict=True):
        assert_matches(reply, reference("smolvlm"), parts, do_image_splitting=False)
    assert {decoder.health() for decoder in cluster.decoders} == {"SERVING"}


def test_a_sequence_holds_no_embedding_after_prefill_and_ends_when_its_client_leaves(cluster):
    def held(budget):
        return total(cluster.decoders, "chiasm_budget_used", budget=budget)

    endless = {"max_tokens": 900, "stream": True, "extra": {"ignore_eos": True}}
    generated = total(cluster.decoders, "vllm:generation_tokens_total")
    with cluster.gateway.chat(user(noise((99, 99), 102), detail="low"), **endless) as stream:
        next(stream)
        wait_until(lambda: held("max-embedding-bytes") == 0)
        assert held("max-sequences") == 1
    wait_until(lambda: held("max-sequences") == 0)
    time.sleep(0.5)
    assert total(cluster.decoders, "vllm:generation_tokens_total") - generated < 900


async def test_five_times_capacity_gets_answers_or_refusals_and_health_stays_up(cluster):
    body = {"max_tokens": 24, "ignore_eos": True, "temperature": 0}
    bodies = [
        body | {"messages": HELLO if n % 2 else [cluster.cases[n % 8][0]]} for n in range(240)
    ]
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=cluster.gateway.url, limits=limits, timeout=120) as http:
        flood = asyncio.gather(*(http.post(CHAT, json=body) for body in bodies))
        while not flood.done():
            # A probe's own timeout, not a benchmark: Kubernetes would restart us past it.
            probe = await asyncio.to_thread(cluster.gateway.http.get, "/health", timeout=5)
            assert probe.status_code == 200
            await asyncio.sleep(0.1)
    statuses = Counter(response.status_code for response in flood.result())
    assert statuses.keys() == {200, 429}
    assert statuses[200] >= 48
    assert all(r.headers["retry-after"] for r in flood.result() if r.status_code == 429)
    wait_until(lambda: total(cluster.decoders, "chiasm_budget_used") == 0)
