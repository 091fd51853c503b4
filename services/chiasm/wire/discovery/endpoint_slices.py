"""A Kubernetes Service's pods, from a watch on its EndpointSlices."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from http import HTTPStatus
from typing import Any

from kubernetes import client, watch

from chiasm.runtime.host.machine import join_address
from chiasm.wire.discovery.kubernetes_api import connect

log = logging.getLogger(__name__)

# Each watch ends after this long and the slices are listed again, which also replaces a connection
# that has silently died.
WATCH_S = 60
REQUEST_TIMEOUT_S = 10
RETRY_INTERVAL_S = 1


class EndpointSlices:
    """Watches one Service. Needs `list` and `watch` rights on endpointslices in its namespace."""

    def __init__(self, target: str, port: int) -> None:
        self._service, _, namespace = target.partition(".")
        self._port = port
        api_client, own_namespace = connect(f"watch the Service {target}")
        self._namespace = namespace or own_namespace
        self._api = client.DiscoveryV1Api(api_client)

    async def addresses(self) -> AsyncIterator[set[str]]:
        loop, changed, closed = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
        latest: set[str] = set()

        def publish(addresses: set[str]) -> None:
            nonlocal latest
            latest = addresses
            if not closed.is_set():
                loop.call_soon_threadsafe(changed.set)

        threading.Thread(target=self._follow, args=(publish, closed), daemon=True).start()
        try:
            while True:
                await changed.wait()
                changed.clear()
                yield latest
        finally:
            closed.set()

    def _follow(self, publish: Callable[[set[str]], None], closed: threading.Event) -> None:
        """Watches until closed. While the API server is down, the last addresses stay in use."""
        last_problem = None
        while not closed.is_set():
            try:
                self._list_and_watch(publish)
                last_problem = None
            except Exception as error:  # the client lets urllib3's and ssl's errors through
                problem = getattr(error, "status", None) or type(error).__name__
                # GONE is routine: our resource version has expired, and the next list renews it.
                if problem not in (last_problem, HTTPStatus.GONE):
                    log.warning("cannot watch the endpoints of %s: %s", self._service, problem)
                last_problem = problem
                closed.wait(RETRY_INTERVAL_S)

    def _list_and_watch(self, publish: Callable[[set[str]], None]) -> None:
        list_slices = self._api.list_namespaced_endpoint_slice
        query = {
            "namespace": self._namespace,
            "label_selector": f"kubernetes.io/service-name={self._service}",
        }
        listing = list_slices(**query, _request_timeout=REQUEST_TIMEOUT_S)
        slices = {item.metadata.name: item for item in listing.items}
        publish(self._usable(slices.values()))
        for event in watch.Watch().stream(
            list_slices,
            **query,
            resource_version=listing.metadata.resource_version,
            timeout_seconds=WATCH_S,
            _request_timeout=WATCH_S + REQUEST_TIMEOUT_S,
        ):
            item = event["object"]
            if event["type"] == "DELETED":
                slices.pop(item.metadata.name, None)
            else:
                slices[item.metadata.name] = item
            publish(self._usable(slices.values()))

    def _usable(self, slices: Iterable[Any]) -> set[str]:
        """The addresses of pods that are not terminating. Unready pods are included, since our own
        health watch sees them start sooner than Kubernetes does."""
        slices = list(slices)
        family = min((item.address_type for item in slices), default=None)  # IPv4, if dual-stack
        return {
            join_address(endpoint.addresses[0], self._port)
            for item in slices
            for endpoint in item.endpoints or ()
            if item.address_type == family
            and not (endpoint.conditions and endpoint.conditions.terminating)
        }
