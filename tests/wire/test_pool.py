import asyncio
import socket
from collections import Counter
from types import SimpleNamespace

import pytest

from chiasm.runtime.errors import StartupError
from chiasm.wire.discovery import sources
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.ranking import by_affinity
from chiasm.wire.v1.peer_pb2 import DescribeResponse
from tests.support.scripted import ScriptedDecoder


def test_rendezvous_hashing_is_even_and_moves_only_a_lost_peers_keys():
    peers = [SimpleNamespace(description=DescribeResponse(instance_id=name)) for name in "abcd"]
    keys = [b"%d" % number for number in range(2000)]

    def homes(some):
        return [by_affinity(some, key)[0].description.instance_id for key in keys]

    assert homes(peers) == homes(peers[::-1])
    assert min(Counter(homes(peers)).values()) > 400
    assert {old for old, new in zip(homes(peers), homes(peers[:3]), strict=True) if old != new} == {
        "d"
    }


async def test_peers_join_and_leave_by_dns(tiny, monkeypatch):
    """The resolver is scripted, since a test cannot change the machine's DNS."""
    answers, real = [], socket.getaddrinfo

    def resolve(host, *arguments):
        if not answers:
            raise socket.gaierror
        return [record for answer in answers for record in real(answer, *arguments)]

    async def settles_on(*hosts):
        async with asyncio.timeout(20):
            while {peer.address for peer in pool.ready()} != {f"{h}:{first.port}" for h in hosts}:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(sources, "DNS_INTERVAL_S", 0.05)
    first, second = (ScriptedDecoder(tiny("smolvlm")) for _ in range(2))
    second.host, second.port = "127.0.0.2", first.port
    pool = Pool([f"dns:///decoders:{first.port}"], DescribeResponse(role="decoder"))
    with first, second:
        async with pool.running():
            answers[:] = ["127.0.0.1"]
            await settles_on("127.0.0.1")
            answers[:] = ["127.0.0.1", "127.0.0.2"]
            await settles_on("127.0.0.1", "127.0.0.2")
            answers[:] = ["127.0.0.2"]
            await settles_on("127.0.0.2")
            answers.clear()
            await asyncio.sleep(0.3)
            assert len(pool.ready()) == 1


@pytest.mark.parametrize("spec", ["encoder", "http://encoder:8002", "dns://encoder:8002"])
def test_a_mistyped_peer_is_explained(spec):
    with pytest.raises(StartupError, match="dns:///NAME:PORT"):
        sources.discover(spec)
