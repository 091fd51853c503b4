import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from chiasm.cache.connection import RedisConnection
from chiasm.cache.store import CacheStore
from chiasm.decoder.engine import Engine
from chiasm.decoder.engine_args import build_engine_args
from chiasm.decoder.folder import write_engine_folder
from chiasm.decoder.service import DecoderService
from chiasm.decoder.settings import DecoderOptions, DecoderSettings
from chiasm.models import identity
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import Family
from chiasm.models.registry import load_family
from chiasm.rpc.server import RpcServer, Service
from chiasm.telemetry.metrics import serve_metrics
from chiasm.v1 import decoder_pb2
from chiasm.v1.peer_pb2 import DescribeResponse

log = logging.getLogger(__name__)

CONTRACT = decoder_pb2.DESCRIPTOR.services_by_name["DecoderService"]


async def run(settings: DecoderSettings) -> None:
    serve_metrics(settings.host, settings.metrics_port)
    await RpcServer("decoder", CONTRACT, settings, settings.port).run(load(settings))


@asynccontextmanager
async def load(options: DecoderOptions) -> AsyncIterator[Service]:
    async with RedisConnection.open(options) as redis:
        with TemporaryDirectory(prefix="chiasm-engine-") as folder:
            # In a thread, so that health checks are answered meanwhile.
            family, engine, description = await asyncio.to_thread(_start, options, Path(folder))
            with closing(engine):
                await engine.warm_up()
                store = CacheStore(redis, options)
                service = DecoderService(family, description, engine, store, options)
                yield Service(description, service.handle, engine.watch)


def _start(options: DecoderOptions, folder: Path) -> tuple[Family, Engine, DescribeResponse]:
    checkpoint = Checkpoint(options.model, options.revision)
    family = load_family(checkpoint)
    args = build_engine_args(options, family, folder)
    write_engine_folder(folder, checkpoint, family)
    description = DescribeResponse(
        config_id=identity.config_id(family),
        tokenizer_id=identity.tokenizer_id(checkpoint, family),
        weights_id=identity.weights_id(checkpoint),
        fingerprint=identity.embedding_fingerprint(checkpoint, family, args.dtype),
        dtype=args.dtype,
    )
    log.info("starting vLLM in %s", args.dtype)
    engine = Engine(args)
    description.max_model_len = engine.max_model_len
    return family, engine, description
