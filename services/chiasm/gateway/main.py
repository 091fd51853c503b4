"""Starts the gateway: its pools of peers, the pipeline and the HTTP server."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from chiasm.gateway.http.app import build_app
from chiasm.gateway.http.connections import Connections
from chiasm.gateway.http.endpoint import Admission
from chiasm.gateway.http.front import Front
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewaySettings
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.from_peers import open_checkpoint, own_checkpoint
from chiasm.models.identity import expected_weights
from chiasm.models.registry import is_tuned
from chiasm.runtime.concurrency import TaskGroup, in_background, stop_signal
from chiasm.runtime.host.machine import listen
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1.peer_pb2 import DescribeResponse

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
    app = Front(settings)
    server = _Server(_server_config(app, connections))
    stop = stop_signal()
    # A mistake in local files ends the start before it listens. Peers may take minutes to come.
    own = await own_checkpoint(settings)
    loading = asyncio.ensure_future(_load(settings, own))
    if own and is_tuned(own, settings.encoder_impl):
        await loading

    async def serve_model() -> None:
        model, weights = await loading
        async with _pipeline(settings, model, weights) as pipeline:
            app.routes = build_app(pipeline, admission, settings.merge_metrics)
            # Without this, each full collection walks the libraries' objects and stalls streams.
            gc.freeze()
            await asyncio.Future()

    async with in_background(serve_model()), TaskGroup() as group:
        group.start(server.serve(listeners))
        log.info("gateway listening on %s:%d", settings.host, settings.port)
        await stop.wait()
        connections.drain()
        await admission.lifecycle.drain(settings.shutdown_timeout)
        server.should_exit = True


async def _load(
    settings: GatewaySettings, own: Checkpoint | None
) -> tuple[ServedModel, DescribeResponse]:
    """The model, and the part of a decoder's description that shows it to hold the weights."""
    weights = DescribeResponse(model=settings.model, revision=settings.revision or "")
    async with open_checkpoint(settings, own, "decoder", settings.decoder_peers) as checkpoint:
        model = await asyncio.to_thread(ServedModel.load, settings, checkpoint)
    return model, await asyncio.to_thread(expected_weights, own) if own else weights


@asynccontextmanager
async def _pipeline(
    settings: GatewaySettings, model: ServedModel, weights: DescribeResponse
) -> AsyncIterator[Pipeline]:
    tls = PeerTls.of(settings)

    def engines(role: str, peers: list[str]) -> Pool:
        expected = DescribeResponse(
            role=role, config_id=model.config_id, tokenizer_id=model.tokenizer_id
        )
        expected.MergeFrom(weights)
        return Pool(peers, expected, alike=("fingerprint", "weights_id"), tls=tls)

    expected = DescribeResponse(role="preprocessor", config_id=model.config_id)
    preprocessors = Pool(
        settings.preprocessor_peers if model.family.takes_media else [], expected, tls=tls
    )
    decoders = engines("decoder", settings.decoder_peers)
    prefillers = (
        engines("prefiller", settings.prefiller_peers) if settings.prefiller_peers else None
    )
    async with (
        preprocessors.running(),
        decoders.running(),
        prefillers.running() if prefillers else nullcontext(),
    ):
        yield Pipeline(model, preprocessors, decoders, prefillers)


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
