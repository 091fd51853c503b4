"""Faults under continuous load. Every answer is checked against transformers'."""

import signal

import pytest

from tests.support.photos import noise, user
from tests.support.processes import Gateway, all_gone, wait_until
from tests.support.replies import CHAT, HELLO, error_of
from tests.system.pools.conftest import total

pytestmark = [pytest.mark.engine, pytest.mark.slow]

ENCODED = "chiasm_encoded_units_total"
LONG = {"max_tokens": 300, "extra": {"ignore_eos": True}}


def assert_unharmed(load):
    assert load.failures == load.interrupted == []


def is_busy(decoder):
    return decoder.metric("chiasm_budget_used", budget="max-sequences") > 0


@pytest.mark.parametrize("fault", ["kill", "freeze", "drain"])
@pytest.mark.parametrize("role", ["preprocessors", "encoders"])
def test_losing_a_preprocessor_or_an_encoder_fails_no_request(cluster, role, fault):
    victim = getattr(cluster, role)[0]
    callers = [cluster.gateway] if role == "preprocessors" else cluster.preprocessors
    with cluster.load() as load:
        if fault == "freeze":
            with victim.frozen():
                wait_until(lambda: total(callers, "chiasm_peers", state="down") == len(callers))
                load.wait_for(8)
        elif fault == "drain":
            victim.process.terminate()
            assert victim.process.wait(30) == 0
        else:
            wait_until(lambda: victim.metric("chiasm_budget_used") > 0)
            victim.kill()
    assert_unharmed(load)


def corrupt(client):
    for name in client.scan_iter(count=1000):
        client.setrange(name, 20, b"damage")


@pytest.mark.parametrize("fault", ["flush", "corrupt", "freeze", "kill and restart"])
def test_no_fault_of_redis_fails_a_request_and_caching_resumes(cluster, fault):
    redis = cluster.redis
    with cluster.load() as load:
        if fault == "freeze":
            with redis.frozen():
                load.wait_for(16)
        elif fault == "kill and restart":
            redis.kill()
            load.wait_for(16)
            redis.start()
        else:
            for _ in range(12):
                redis.client.flushall() if fault == "flush" else corrupt(redis.client)
                load.wait_for(2)
    assert_unharmed(load)
    cluster.mend()
    before = total(cluster.encoders, ENCODED)
    for _ in range(3):
        cluster.gateway.chat(cluster.cases[0][0], extra={"cache_salt": fault})
    assert total(cluster.encoders, ENCODED) - before == 1


def test_a_redis_smaller_than_one_request(cluster, reference):
    parts = [noise((50, 50), 300 + seed) for seed in range(10)]  # 415 kB of embeddings
    expected = reference("smolvlm").answer(("user", *parts), split=False, max_tokens=8)[1]
    client = cluster.redis.client
    client.flushall()
    evicted = client.info()["evicted_keys"]
    client.config_set("maxmemory", client.info()["used_memory"] + 200_000)
    try:
        reply = cluster.gateway.chat(user(*parts, detail="low"), max_tokens=8)
        assert client.info()["evicted_keys"] > evicted
        with cluster.load() as load:
            pass
    finally:
        client.config_set("maxmemory", "256mb")
    assert reply.choices[0].token_ids == expected
    assert_unharmed(load)


def test_a_draining_gateway_finishes_its_streams_and_refuses_more(cluster):
    with Gateway(cluster.model, resizer="pillow", **cluster.peers) as gateway:
        gateway.http.headers["connection"] = "close"  # the drain closes idle connections
        stream = gateway.wait_ready().chat(*HELLO, stream=True, **LONG)
        with (
            cluster.decoders[0].frozen(),
            cluster.decoders[1].frozen(),
        ):  # so that it cannot end yet
            gateway.process.terminate()
            wait_until(lambda: gateway.http.get("/ready").status_code == 503)
            assert gateway.http.get("/health").status_code == 200
            assert "shutting down" in error_of(gateway.http.post(CHAT, json={}), 503)["message"]
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert gateway.process.wait(30) == 0


def test_a_draining_decoder_finishes_its_streams_and_fails_no_request(cluster):
    stream = cluster.gateway.chat(*HELLO, stream=True, **LONG)
    (victim,) = filter(is_busy, cluster.decoders)
    victim.process.terminate()
    with cluster.load() as load:
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert victim.process.wait(60) == 0
    assert_unharmed(load)


def test_a_killed_decoders_answers_go_on_from_their_tokens_on_the_other(cluster):
    question = cluster.cases[0][0]
    options = LONG | {"n": 2, "frequency_penalty": 0.5, "max_tokens": 400}
    expected = [choice.token_ids for choice in cluster.gateway.chat(question, **options).choices]
    tokens, stream = [[], []], cluster.gateway.chat(question, stream=True, **options)
    with cluster.gateway.growth("chiasm_resumed_answers_total") as resumed:
        for number, chunk in enumerate(stream):
            tokens[chunk.choices[0].index] += getattr(chunk.choices[0], "token_ids", [])
            if number == 20:
                next(filter(is_busy, cluster.decoders)).kill()
        assert (tokens, resumed()) == (expected, 1)


def engine_of(decoder):
    (engine,) = [process for process in decoder.descendants() if "EngineCor" in process.name()]
    return engine


def test_a_hung_engine_is_noticed_and_its_requests_move(cluster):
    with cluster.load() as load:
        victim = wait_until(lambda: next(filter(is_busy, cluster.decoders), None))
        engine = engine_of(victim)
        engine.suspend()
        assert victim.process.wait(60) == 1
    assert_unharmed(load)
    assert "the vLLM engine has made no progress" in victim.log
    wait_until(lambda: all_gone([engine]))


def test_an_engine_ends_when_its_decoder_alone_is_killed(cluster):
    """As by the kernel when memory runs out. An engine left running would keep its GPUs."""
    victim = cluster.decoders[0]
    engine = engine_of(victim)
    victim.process.kill()
    wait_until(lambda: all_gone([engine]), 20)


def test_a_dead_engine_turns_its_decoder_red(running_cluster):
    decoder = next(d for d in running_cluster.decoders if d.process.poll() is None).wait_ready()
    engine_of(decoder).send_signal(signal.SIGKILL)
    wait_until(lambda: decoder.health("liveness") != "SERVING")
    assert decoder.process.wait(30) == 1
    assert "the vLLM engine has died" in decoder.log
