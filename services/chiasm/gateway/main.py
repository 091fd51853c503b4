"""Starts the gateway: its pools of peers, the pipeline and the HTTP server."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import uvicorn

from chiasm.concurrency import stop_signal, task_group
from chiasm.gateway.model import ServedModel
from chiasm.gateway.pipeline import Pipeline
from chiasm.gateway.settings import GatewaySettings
from chiasm.gateway.web.app import build_app
from chiasm.gateway.web.connections import Connections
from chiasm.gateway.web.endpoint import Admission
from chiasm.machine import listen
from chiasm.rpc.pool import Pool
from chiasm.rpc.tls import PeerTls
from chiasm.v1.peer_pb2 import DescribeResponse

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
    connections, tls = Connections(settings), PeerTls.of(settings)
    model = ServedModel.load(settings)
    stop = stop_signal()
    preprocessors = Pool(
        settings.preprocessor_peers,
        DescribeResponse(role="preprocessor", config_id=model.config_id),
        tls=tls,
    )

    def engines(role: str, peers: list[str]) -> Pool:
        expected = DescribeResponse(
            role=role, config_id=model.config_id, tokenizer_id=model.tokenizer_id
        )
        return Pool(peers, expected, alike=("fingerprint", "weights_id"), tls=tls)

    decoders = engines("decoder", settings.decoder_peers)
    prefillers = (
        engines("prefiller", settings.prefiller_peers) if settings.prefiller_peers else None
    )
    admission = Admission(settings)
    pipeline = Pipeline(model, preprocessors, decoders, prefillers)
    app = build_app(pipeline, admission, settings.merge_metrics)
    config = uvicorn.Config(
        app,
        http=connections.protocol,  # type: ignore[arg-type]
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=FLUSH_S,
    )
    server = _Server(config)
    # Without this, each full collection would walk the libraries' objects and stall every stream.
    gc.freeze()
    async with (
        preprocessors.running(),
        decoders.running(),
        prefillers.running() if prefillers else nullcontext(),
        task_group() as group,
    ):
        group.create_task(server.serve(listeners))
        log.info("gateway listening on %s:%d", settings.host, settings.port)
        await stop.wait()
        await admission.lifecycle.drain(settings.shutdown_timeout)
        server.should_exit = True
