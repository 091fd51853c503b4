"""Redis as operators run it: with a password, TLS, or as a Cluster."""

import asyncio
import subprocess
from contextlib import ExitStack

import pytest

from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.machine import free_port
from tests.cache.test_store import KEY, SPEC, embedding, eventually_stores, open_store
from tests.support.processes import RedisServer, flags, wait_until

pytestmark = pytest.mark.slow

PASSWORD = "p@ss/word"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A certificate for 127.0.0.1, and the flags that make Redis serve it."""
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    extras = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *extras], check=True, capture_output=True)
    files = {"tls_cert_file": certificate, "tls_key_file": key, "tls_ca_cert_file": certificate}
    return certificate, flags(**files, tls_auth_clients="no", requirepass=PASSWORD)


async def test_a_password_and_tls(tls):
    certificate, options = tls
    port = free_port()
    url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}"
    with RedisServer(*options, "--tls-port", port, password=PASSWORD):
        async with open_store(url, redis_password=PASSWORD) as store:
            assert await store.put_unit(KEY, embedding())
        async with open_store(url.partition("?")[0], redis_password=PASSWORD) as store:
            assert not await store.put_unit(KEY, embedding())  # the certificate is not trusted
        for wrong in (None, "wrong"):
            with pytest.raises(StartupError, match="refused the password"):
                async with open_store(url, redis_password=wrong):
                    pass


async def test_a_cluster_with_a_password_and_tls_and_a_node_that_restarts(tls, tmp_path):
    certificate, options = tls
    with ExitStack() as running:
        nodes, ports = [], [(free_port(), free_port()) for _ in range(3)]
        for index, (port, bus) in enumerate(ports):
            own = flags(
                tls_port=port, cluster_port=bus, cluster_config_file=tmp_path / f"{index}.conf"
            )
            clustered = flags(
                cluster_enabled="yes", tls_cluster="yes", cluster_announce_ip="127.0.0.1"
            )
            nodes.append(
                running.enter_context(RedisServer(*options, *own, *clustered, password=PASSWORD))
            )
            slots = index * 16384 // 3, (index + 1) * 16384 // 3 - 1
            nodes[-1].client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            nodes[-1].client.execute_command("CLUSTER", "MEET", "127.0.0.1", *ports[0])
        wait_until(lambda: all(n.client.cluster("info")["cluster_state"] == "ok" for n in nodes))

        url = f"rediss://127.0.0.1:{ports[0][0]}?ssl_ca_certs={certificate}"
        async with open_store(url, redis_password=PASSWORD) as store:
            units = {bytes([seed]) * 32: embedding(seed) for seed in range(4)}
            assert all(await asyncio.gather(*(store.put_unit(*unit) for unit in units.items())))
            specs = dict.fromkeys(units, SPEC)
            assert await store.present_units(specs) == units.keys()
            assert await store.get_units(specs) == units
            assert all(node.client.dbsize() for node in nodes)
            nodes[1].kill()
            assert len(await store.get_units(specs)) < 4
            nodes[1].start()
            await eventually_stores(store)

        nodes[2].client.config_set("maxmemory", 0)
        with pytest.raises(StartupError, match="set maxmemory"):
            async with open_store(url, redis_password=PASSWORD):
                pass
