"""A rolling upgrade under load, one process at a time. Every answer is checked."""

import random
from contextlib import ExitStack

import pytest

from chiasm.machine import free_port
from tests.pools.conftest import Load, make_cases, under_load
from tests.support.encoders import describe
from tests.support.photos import user
from tests.support.processes import Gateway, RedisServer, Service, wait_until
from tests.support.released import unpack_release
from tests.support.replies import CHAT, error_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]

ROLES = {"preprocessor": 2, "encoder": 2, "decoder": 3}  # how many of each ever run


class Fleet:
    """`gateway` is any of those that a load balancer has in its list."""

    def __init__(self, model, reference, running):
        self.model, self._running, self.in_service = model, running, []
        self.redis = running.enter_context(RedisServer())
        self.cases = make_cases(reference)
        self._ports = {role: [free_port() for _ in range(n)] for role, n in ROLES.items()}
        self._unused = {role: iter(ports) for role, ports in self._ports.items()}

    @property
    def gateway(self):
        return random.choice(self.in_service)

    def start(self, role, env=None, **options):
        if role == "gateway":
            peers = self._peers("preprocessor") | self._peers("decoder")
            env = (env or {}) | {"CHIASM_RESIZER": "pillow"}  # as the reference and the release
            return self._running.enter_context(Gateway(self.model, env, **peers))
        options |= {"redis_url": self.redis.url, "port": next(self._unused[role])}
        options |= {
            "preprocessor": {"decode_workers": 1} | self._peers("encoder"),
            "encoder": {"encoder_threads": 1},
            "decoder": {"decoder_threads": 1},
        }[role]
        return self._running.enter_context(Service(role, self.model, env, **options))

    def _peers(self, role):
        return {f"{role}_peers": ",".join(f"127.0.0.1:{port}" for port in self._ports[role])}


def has_ready(caller, role, count):
    return lambda: caller.metric("chiasm_peers", role=role, state="ready") == count


def test_an_upgrade_from_the_release_and_then_of_the_context_length(tiny, reference, tmp_path):
    released = unpack_release(tmp_path)
    with ExitStack() as running:
        fleet = Fleet(tiny("smolvlm"), reference("smolvlm"), running)
        old = {role: fleet.start(role, released) for role in ("encoder", "preprocessor", "gateway")}
        old["decoder"] = fleet.start("decoder", released, max_model_len=1024)
        decoder = fleet.start("decoder", max_model_len=1024)
        for process in [*old.values(), decoder]:
            process.wait_ready()
        assert (describe(old["decoder"]).on_demand, describe(decoder).on_demand) == (False, True)
        wait_until(has_ready(old["preprocessor"], "encoder", 1))
        wait_until(has_ready(old["gateway"], "decoder", 2))
        fleet.in_service = [old["gateway"]]

        def retire(process):
            load.wait_for(16)
            process.process.terminate()
            assert process.process.wait(60) == 0
            for _ in range(4):  # so that units are also asked for again
                fleet.redis.client.flushall()
                load.wait_for(4)

        with under_load(Load(fleet)) as load:
            gateway = fleet.start("gateway")
            gateway.wait_for_decoders(1)
            wait_until(lambda: gateway.metric("chiasm_peers", state="mismatched") == 2)
            assert "too old" in error_of(gateway.http.get("/ready"), 503)["message"]

            preprocessor = fleet.start("preprocessor").wait_ready()
            wait_until(has_ready(preprocessor, "encoder", 1))
            fleet.in_service.append(gateway.wait_ready())
            retire(old["decoder"])
            fleet.start("encoder").wait_ready()
            for caller in (old["preprocessor"], preprocessor):
                wait_until(has_ready(caller, "encoder", 2))
            retire(old["encoder"])
            retire(old["preprocessor"])
            fleet.in_service.remove(old["gateway"])
            retire(old["gateway"])

            long = {"messages": [user(" one" * 1500)], "max_tokens": 1}
            assert error_of(gateway.http.post(CHAT, json=long))["code"] == "context_length_exceeded"
            longer = fleet.start("decoder", max_model_len=2048).wait_ready()
            wait_until(has_ready(gateway, "decoder", 2))
            for number in range(8):  # some of these would otherwise go to the shorter decoder
                gateway.chat(user(str(number) + " one" * 1500), max_tokens=1)
            assert gateway.client.models.list().data[0].max_model_len == 1024
            with (
                decoder.growth("vllm:prompt_tokens_total") as on_shorter,
                longer.growth("vllm:prompt_tokens_total") as on_longer,
            ):
                wait_until(lambda: on_shorter() and on_longer())
            retire(decoder)
            assert gateway.client.models.list().data[0].max_model_len == 2048
        print(f"{load.num_done} requests")
        assert load.failures == load.interrupted == []
