"""A real decoder's budgets and queue, between prompts and between tenants."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import Gateway, wait_until
from tests.support.replies import CHAT, HELLO, error_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def test_a_request_of_many_prompts_does_not_refuse_itself(cluster):
    """The decoders take 48 sequences between them."""
    body = {"prompt": [f"Prompt {n}" for n in range(64)], "max_tokens": 8, "ignore_eos": True}
    reply = cluster.gateway.http.post("/v1/completions", json=body)
    assert reply.json()["usage"]["completion_tokens"] == 64 * 8
    too_many = cluster.gateway.http.post(CHAT, json={"messages": HELLO, "n": 25})
    assert "--max-sequences" in error_of(too_many, 413)["message"]


def test_a_tenants_request_passes_anothers_queue_in_the_engine(cluster, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("tenants: [{name: small, keys: [small]}]")
    decoder, finished = cluster.decoders[0], []
    with (
        Gateway(
            cluster.model, decoder_peers=decoder.address, tenants=file, api_key="flood"
        ) as front,
        ThreadPoolExecutor(24) as pool,
    ):
        front.wait_for_decoders()

        def ask(key, number):
            # Two such prompts do not fit the KV cache together.
            words = f"{number} " + "one " * (700 if key == "flood" else 1)
            body = {"prompt": words, "max_tokens": 30, "ignore_eos": True}
            reply = front.http.post("/v1/completions", json=body, headers={"x-api-key": key})
            finished.append(key)
            return reply.status_code

        floods = [pool.submit(ask, "flood", number) for number in range(24)]
        wait_until(lambda: decoder.metric("chiasm_budget_used", budget="max-sequences") >= 18)
        before = len(finished)
        assert ask("small", 0) == 200
        assert [flood.result() for flood in floods] == [200] * 24
    assert finished.index("small") - before <= 4
