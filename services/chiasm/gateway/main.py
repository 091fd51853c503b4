"""Starts the gateway: its models and the HTTP server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from chiasm.gateway.fleet.fleet import Fleet, OneModel
from chiasm.gateway.http.admission import Admission
from chiasm.gateway.http.app import build_app
from chiasm.gateway.http.connections import Connections
from chiasm.gateway.http.front import guarded
from chiasm.gateway.settings import GatewaySettings
from chiasm.runtime.concurrency import TaskGroup, stop_signal
from chiasm.runtime.host.machine import listen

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
    app = guarded(build_app(fleet, admission), settings)
    server = _Server(_server_config(app, connections))
    stop = stop_signal()
    async with fleet.running(), TaskGroup() as group:
        group.start(server.serve(listeners))
        log.info("gateway listening on %s:%d", settings.host, settings.port)
        await stop.wait()
        connections.drain()
        await admission.lifecycle.drain(settings.shutdown_timeout)
        server.should_exit = True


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
