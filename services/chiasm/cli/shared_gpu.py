"""`chiasm decoder --with-encoder`: both services in one process, on one GPU."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from chiasm.cli.settings import DecoderCommandSettings
from chiasm.decoder import main as decoder
from chiasm.encoder import main as encoder
from chiasm.runtime.concurrency import gather, stop_signal
from chiasm.runtime.settings import SHARED_ENCODER_FRACTION, engine_fraction
from chiasm.runtime.telemetry.metrics import serve_metrics
from chiasm.wire.rpc.server import RpcServer, Service


async def run(settings: DecoderCommandSettings) -> None:
    """The encoder is capped and warmed first, and then stays idle until the engine has measured
    the device: vLLM fails if another user of the GPU frees memory meanwhile."""
    decoder.require_device(settings)
    share = settings.encoder_gpu_memory_fraction or SHARED_ENCODER_FRACTION
    fitted = {
        "encoder_gpu_memory_fraction": share,
        "gpu_memory_utilization": settings.gpu_memory_utilization or engine_fraction(share),
    }
    options = settings.model_copy(update=fitted)
    encoder_warm, engine_started = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def load_encoder() -> AsyncIterator[Service]:
        async with encoder.load(options) as service:
            encoder_warm.set()
            await engine_started.wait()
            yield service

    @asynccontextmanager
    async def load_decoder() -> AsyncIterator[Service]:
        await encoder_warm.wait()
        async with decoder.load(options) as service:
            engine_started.set()
            yield service

    serve_metrics(settings.host, settings.metrics_port)
    stop = stop_signal()
    unprobed = settings.model_copy(update={"probe_port": None})  # that port is the decoder's
    encoding = RpcServer("encoder", encoder.CONTRACT, unprobed, settings.encoder_port)
    decoding = RpcServer(settings.peer_role, decoder.CONTRACT, settings, settings.port)
    await gather([encoding.run(load_encoder(), stop), decoding.run(load_decoder(), stop)])
