"""Against a real API server. The addresses are only listed, never connected to."""

import asyncio
import json

import pytest

from chiasm.wire.discovery.sources import discover

pytestmark = pytest.mark.kubernetes


def publish(kubernetes, name, endpoints, service="encoder"):
    metadata = {"name": name, "labels": {"kubernetes.io/service-name": service}}
    document = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata}
    document["addressType"] = "IPv4"
    document["endpoints"] = [
        {"addresses": [f"192.0.2.{host}"], "conditions": conditions}
        for host, conditions in endpoints.items()
    ]
    kubernetes.run("kubectl", "apply", "-f", "-", input=json.dumps(document))


async def test_the_watch_follows_pods_and_outlives_the_api_server(kubernetes, monkeypatch, caplog):
    async def sees(*hosts):
        async with asyncio.timeout(60):
            while await anext(updates) != {f"192.0.2.{host}:8002" for host in hosts}:
                pass

    monkeypatch.setenv("KUBECONFIG", kubernetes.kubeconfig_of("watcher"))
    publish(kubernetes, "a", {1: {"ready": True}, 2: {"ready": False}})
    publish(kubernetes, "other", {9: {}}, service="decoder")
    updates = discover("kubernetes:///encoder.default:8002")
    first = asyncio.create_task(sees(1, 2))
    async with asyncio.timeout(30):
        while "403" not in caplog.text:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    for grant in (
        "create role watcher --verb list,watch --resource endpointslices.discovery.k8s.io",
        "create rolebinding watcher --role watcher --user watcher",
    ):
        kubernetes.run("kubectl", *grant.split())
    await first

    publish(kubernetes, "b", {3: {}})
    await sees(1, 2, 3)
    publish(kubernetes, "a", {1: {"ready": False, "terminating": True}, 2: {"ready": True}})
    await sees(2, 3)
    publish(kubernetes, "a", {})
    await sees(3)
    kubernetes.api_server.kill()
    kubernetes.api_server.start()
    kubernetes.wait_ready()
    kubernetes.run("kubectl", "delete", "endpointslice", "b")
    await sees()
    await updates.aclose()
