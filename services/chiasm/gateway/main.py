"""Starts the gateway: its models and the HTTP server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from chiasm.gateway.admission import Admission
from chiasm.gateway.dispatch import Dispatcher
from chiasm.gateway.fleet.fleet import Fleet, OneModel
from chiasm.gateway.http.app import build_app
from chiasm.gateway.http.connections import Connections
from chiasm.gateway.http.front import guarded
from chiasm.gateway.settings import GatewaySettings
from chiasm.gateway.tenants import Tenants
from chiasm.runtime.concurrency import TaskGroup, in_background, stop_signal
from chiasm.runtime.host.machine import listen

if TYPE_CHECKING:
    from chiasm.storage.storage import Storage

log = logging.getLogger(__name__)

# Idle connections are kept longer than load balancers keep them, so the balancer closes first.
KEEP_ALIVE_S = 75
FLUSH_S = 5  # the wait after draining, for answers that are still in socket buffers


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's handlers would close the port at once, but probes need it while we drain


async def run(settings: GatewaySettings) -> None:
    listeners = [listen(settings.host, p) for p in (settings.port, settings.probe_port) if p]
    connections, admission = Connections(settings), Admission(settings)
    fleet = Fleet(settings) if settings.models else OneModel(settings)
    tenants, storage = Tenants(settings), _storage(settings)
    dispatcher = Dispatcher(fleet.router, admission, storage)
    app = guarded(build_app(fleet, dispatcher), settings, tenants)
    server = _Server(_server_config(app, connections))
    stop = stop_signal()
    async with (
        fleet.running(),
        storage.running() if storage else nullcontext(),
        TaskGroup() as group,
    ):
        group.start(server.serve(listeners))
        log.info("gateway listening on %s:%d", settings.host, settings.port)
        async with in_background(_work_on_batches(dispatcher, tenants)):
            await stop.wait()
        connections.drain()
        await admission.lifecycle.drain(settings.shutdown_timeout)
        server.should_exit = True


def _storage(settings: GatewaySettings) -> "Storage | None":
    """Its libraries are imported only if it is on."""
    has_place = settings.data_dir or settings.database_url or settings.object_store_url
    if not (settings.storage and has_place):
        log.info("storage is off, so nothing that clients send is kept")
        return None
    from chiasm.storage.storage import Storage

    return Storage(settings)


async def _work_on_batches(dispatcher: Dispatcher, tenants: Tenants) -> None:
    if dispatcher.storage and dispatcher.admission.options.batch_concurrency:
        from chiasm.gateway.batches.worker import BatchWorker

        await BatchWorker(dispatcher.storage, dispatcher, tenants).run()


def _server_config(app: ASGIApp, connections: Connections) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        http=connections.protocol,  # type: ignore[arg-type]
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=FLUSH_S,
    )
